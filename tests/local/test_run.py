import os
import pty
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from drawbar.agent import processes
from drawbar_cli.app import app
from tests.agent.harness import RUN, is_alive, wait_for
from tests.local.harness import manifest, script

CLAIM = {"claimName": "any"}
SLEEPS = "import time; print('up'); time.sleep(600)"


def test_a_script_sees_the_folder_its_variables_and_this_interpreter(start, tmp_path):
    code = """
        import os, sys
        names = "RANK", "WORLD_SIZE", "OUT", "TOKEN", "CUDA_VISIBLE_DEVICES"
        print(sys.executable, sys.argv[1], *map(os.environ.get, names), end="!")
    """
    env = [
        {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}},
        {"name": "OUT", "value": "/checkpoints/$(TOKEN)"},
    ]
    job = script(code, env=env, workers={"count": 2, "ranksPerWorker": 2}, image="mine:1")
    job["spec"]["command"].append("--data=/checkpoints/d")
    run = start(job, env={"TOKEN": "t"})
    status = run.status(0)
    assert (status["phase"], status["attempt"], status["placement"]["workers"]) == ("Succeeded", 1, 2)
    volume = tmp_path / "volume"
    assert (
        f"[worker 1] [rank 3] {sys.executable} --data={volume}/d 3 4 {volume}/t t !" in run.out.splitlines()
    )
    assert "Ignored without a cluster: image" in run.err
    assert "Nothing is saved" in run.err


def test_a_script_that_always_crashes_spends_its_budget_and_fails_with_its_last_words(start):
    status = start(script("print('so far'); exit(3)", recovery={"maxConsecutiveFailures": 3})).status(1)
    assert (status["phase"], status["restarts"]["failures"]) == ("Failed", 4)
    assert (status["lastInterruption"]["exitCode"], status["lastInterruption"]["logTail"]) == (3, "so far\n")


def test_a_killed_agent_is_replaced_and_what_it_left_is_ended(start):
    code = """
        import os, subprocess, time
        if os.environ["DRAWBAR_ATTEMPT"] == "1":
            print("daemon", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
            time.sleep(600)
    """
    run = start(script(code, workers={"count": 2}))
    daemons = run.printed(r"daemon (\d+)", 2)
    os.kill(run.agent_of(1), signal.SIGKILL)
    status = run.status(0)
    assert (status["attempt"], status["lastInterruption"]["worker"]) == (2, 1)
    assert not any(is_alive(int(pid)) for pid in daemons)


def test_a_second_ctrl_c_kills_a_script_that_will_not_stop(start):
    run = start(script("import signal; signal.signal(15, lambda *_: print('no'));" + SLEEPS))
    run.printed("^up")
    run.process.send_signal(signal.SIGINT)
    run.printed("^no")
    run.process.send_signal(signal.SIGINT)
    assert run.status(1)["phase"] == "Suspended"


def test_a_folder_takes_one_run_at_a_time_and_killing_the_run_stops_its_workers(start, tmp_path):
    code = "attach(); me.step(1); print('up'); until(lambda: me.orders.terminating); open('saved', 'w')"
    job = script(RUN + code, checkpoint=CLAIM)
    first = start(job)
    first.printed("^up")
    second = start(job)
    assert second.process.wait(90) == 1
    assert "another `drawbar run` is using" in second.err
    below = processes.descendants(first.process.pid)
    first.process.kill()
    wait_for(lambda: not any(map(is_alive, below)))
    assert (tmp_path / "saved").exists()


def test_per_pod_workers_get_torchruns_settings_and_are_all_recreated(start, tmp_path):
    line = 'echo "$DRAWBAR_ATTEMPT: $PET_NODE_RANK of $PET_NNODES in $1"; '
    line += "case $DRAWBAR_ATTEMPT$PET_NODE_RANK in 10) sleep 600;; 11) exit 5;; esac"
    command = ["sh", "-c", line, "sh", "$(DRAWBAR_CHECKPOINT_DIR)"]
    run = start(manifest(launch="PerPod", command=command, workers={"count": 2}, checkpoint=CLAIM))
    status = run.status(0)
    assert (status["attempt"], status["lastInterruption"]["exitCode"]) == (2, 5)
    assert sorted(run.printed("] 2: (.*)")) == [
        f"{index} of 2 in {tmp_path}/volume/default/j" for index in "01"
    ]


@pytest.mark.parametrize("launch", ["PerRank", "PerPod"])
def test_a_command_that_cannot_be_run_fails_without_retries(start, launch):
    status = start(manifest(launch=launch, command=["no-such-program"])).status(1)
    assert status["message"].endswith("cannot run no-such-program: No such file or directory")
    assert status["attempt"] <= 1


def test_a_failed_save_is_a_warning_and_training_goes_on(start, tmp_path):
    code = """
attach(); me.step(3); me.update(save_error="step 3 was not saved: No space left on device")
until(lambda: os.path.exists("seen"))
"""
    run = start(script(RUN + code, checkpoint=CLAIM))
    wait_for(lambda: "No space left" in run.err, lambda: run.err)
    (tmp_path / "seen").touch()
    assert run.status(0)["attempt"] == 1


def test_it_needs_neither_torch_nor_the_operators_extra():
    code = "import sys, drawbar_cli.local.session; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "kopf", "prometheus_client", "cryptography"} & set(loaded)


def test_a_terminal_gets_a_progress_bar(start):
    ours, theirs = pty.openpty()
    code = "attach(); me.step(40); until(lambda: me.orders.barrier)"
    run = start(script(RUN + code), stderr=theirs, env={"TERM": "xterm"})
    os.close(theirs)
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        shown = b""
        while b"Running step 40/100" not in shown or "━".encode() not in shown:
            shown += terminal.read(4096)
    # The terminal has now hung up.
    run.process.send_signal(signal.SIGTERM)
    assert run.status(1)["progress"]["step"] == 40


@pytest.mark.parametrize(
    ("spec", "folder", "code", "message"),
    [
        ("command: []", "v", 2, "spec.command"),
        ("command: [a]", "job.yaml", 2, "is not a folder"),
        ("command: [a]", "", 2, "--dir is empty"),
        ("command: [a]", "caf\udce9", 2, "--dir is not UTF-8"),
        ("command: [a], env: [{name: UNSET_TOKEN, valueFrom: {secretKeyRef: {}}}]", "v", 2, "UNSET_TOKEN"),
        ("command: [sh, -c, ls /checkpoints]", "a b", 2, "would need quoting"),
        ("command: [a], workers: {count: 99, gpusPerWorker: 8}", "v", 1, "--simulate-gpus"),
    ],
)
def test_what_cannot_run_here_is_refused_before_anything_starts(
    tmp_path, monkeypatch, spec, folder, code, message
):
    monkeypatch.chdir(tmp_path)
    head = "apiVersion: drawbar.dev/v1alpha1\nkind: TrainingJob\nmetadata: {name: j}\n"
    (tmp_path / "job.yaml").write_text(f"{head}spec: {{{spec}}}")
    result = CliRunner().invoke(app, ["run", "job.yaml", "--dir", folder])
    assert (result.exit_code, message in result.stderr) == (code, True), result.output
    assert [path.name for path in tmp_path.iterdir()] == ["job.yaml"]
