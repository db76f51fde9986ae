"""A forked rank is compared with what a new interpreter really does."""

import functools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from drawbar.agent.command import parse_python
from drawbar_api import names, wire
from tests.agent.harness import is_alive, python, wait_for

INTROSPECT = """\
\ufeff# Saved on Windows.\r
import atexit, multiprocessing, pickle, signal, sys, threading, time
class Mine: pass
def double(x): return 2 * x
if __name__ == "__main__":
    print("=", sys.argv, sys.path, sorted(globals()), globals().get("__file__"), __package__, sys.flags)
    print("=", type(pickle.loads(pickle.dumps(Mine()))), repr(sys.stdin.read()), signal.getsignal(2))
    for method in ("fork", "spawn") if "__file__" in globals() else ():
        with multiprocessing.get_context(method).Pool(1) as pool:
            print("=", pool.map(double, [1, 2]))
    atexit.register(print, "= at exit")
    threading.Thread(target=lambda: (time.sleep(0.05), print("= a thread ends"))).start()
    unclosed = open("unclosed", "w"); unclosed.write("flushed")
    sys.exit(3)
"""


@pytest.mark.parametrize(
    "words",
    [["sub/main.py", "a b", ""], ["-u", "-O", "-m", "sub.main", "-x"], ["-c", INTROSPECT[1:], "y"]],
    ids=len,
)
def test_a_forked_rank_behaves_as_under_a_new_interpreter(worker, words):
    (worker.folder / "sub").mkdir()
    (worker.folder / "sub/main.py").write_text(INTROSPECT)
    command = [sys.executable, *words]
    report = worker.run(command, preload=("multiprocessing",))
    assert (report.state, report.failure.exit_code) == ("Failed", 3)
    assert (worker.folder / "unclosed").read_text() == "flushed"
    # Run in a shell's background, pytest ignores SIGINT, and so would its child.
    hear_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    fresh = subprocess.run(
        command, cwd=worker.folder, input="", capture_output=True, text=True, preexec_fn=hear_ctrl_c
    ).stdout
    assert worker.printed("^=.*", fresh.count("\n")) == fresh.splitlines()


@pytest.mark.parametrize("code", ["def f(): 1 / 0\nf()", "def (", "raise SystemExit('no data')", "exit(258)"])
def test_tracebacks_and_exit_codes_are_those_of_a_new_interpreter(worker, code):
    (worker.folder / "x.py").write_text(code)
    fresh = subprocess.run([sys.executable, "x.py"], cwd=worker.folder, capture_output=True, text=True)
    failure = worker.run([sys.executable, "x.py"]).failure
    assert (failure.reason, failure.exit_code, failure.log_tail) == (
        "ExitCode",
        fresh.returncode,
        fresh.stderr,
    )


def test_ranks_get_torchruns_variables_and_omp_is_set_before_the_imports(worker):
    (worker.folder / "early.py").write_text("import os; threads = os.environ['OMP_NUM_THREADS']")
    code = "import early, json, os; print(json.dumps(dict(os.environ, early=early.threads)))"
    checkpointing = wire.Checkpointing("/volume", "a/b", "a/b", "uid", 0)
    idle = worker.prepare(python(code), ranks=2, preload=("early",), checkpointing=checkpointing)
    running = worker.begin(worker=1, workers=3)
    assert worker.final().state == "Succeeded"
    assert running.port not in (0, idle.port)
    expected = {
        "RANK": "3",
        "LOCAL_RANK": "1",
        "WORLD_SIZE": "6",
        "LOCAL_WORLD_SIZE": "2",
        "GROUP_RANK": "1",
        "GROUP_WORLD_SIZE": "3",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(idle.port),
        "early": "1",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_RUN_ID": "uid",
        "GLOO_SOCKET_IFNAME": "lo",
        names.ATTEMPT_ENV: "1",
        names.CHECKPOINT_DIR_ENV: "/volume/a/b",
    }
    seen = json.loads(worker.printed(r"^\[rank 3\] (.*)")[0])
    assert {name: seen[name] for name in expected} == expected


def test_modules_are_imported_once_and_the_script_is_read_at_each_attempt(worker):
    (worker.folder / "slow.py").write_text("print('importing')")
    (worker.folder / "x.py").write_text("import slow; print('old')")
    worker.run([sys.executable, "x.py"], preload=("slow",))
    (worker.folder / "x.py").write_text("import slow; print('new')")
    worker.begin()
    worker.printed("^new")
    assert worker.log.count("importing") == 1


def test_a_file_of_the_users_wins_over_a_module_that_is_loaded_already(worker):
    (worker.folder / "dataclasses.py").write_text("print('mine')")
    assert worker.run(python("import dataclasses")).state == "Succeeded"
    worker.printed("^mine")


def test_other_commands_are_executed_as_given(worker):
    report = worker.run(["sh", "-c", 'yes | head -1; echo "$RANK $1"; exit 7', "sh", "$HOME; *"])
    assert (report.failure.exit_code, report.failure.log_tail) == (7, "y\n0 $HOME; *\n")


@pytest.mark.parametrize(
    "command", [["no-such-program"], ["./token"], [sys.executable, "missing.py"]], ids=str
)
def test_a_command_that_cannot_be_run_is_fatal(worker, command):
    failure = worker.run(command).failure
    assert (failure.reason, failure.fatal) == ("CannotRun", True)
    assert command[-1] in failure.message


def test_a_script_with_windows_line_endings_is_not_called_missing(worker):
    (script := worker.folder / "start.sh").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    script.chmod(0o755)
    assert "Windows line endings" in worker.run(["./start.sh"]).failure.message


def test_references_to_variables_are_expanded_as_in_a_containers_command(worker):
    worker.run([*python("import sys; print(sys.argv[1:])"), "out-$(RANK)", "$$(RANK)", "$(UNSET) $$ $RANK"])
    assert worker.printed(r"^\[.*") == ["['out-0', '$(RANK)', '$(UNSET) $$ $RANK']"]


def test_a_named_module_that_does_not_import_is_fatal(worker):
    failure = worker.run(python("pass"), preload=("json", "no_such_module")).failure
    assert (failure.reason, failure.fatal) == ("PreloadFailed", True)
    assert "no_such_module" in failure.message


@pytest.mark.parametrize(
    ("module", "said"),
    [
        (
            "import threading, time; threading.Thread(target=time.sleep, args=(99,)).start()",
            "started threads",
        ),
        ("import os; os._exit(9)", "another with no imports"),
    ],
)
def test_imports_that_forbid_a_fork_only_make_the_start_slower(worker, module, said):
    (worker.folder / "bad.py").write_text(module)
    assert (
        worker.run(python("import sys; assert 'bad' not in sys.modules"), preload=("bad",)).state
        == "Succeeded"
    )
    worker.printed(said)


def test_default_modules_that_are_missing_are_skipped(new_worker, tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    worker = new_worker(env={"PYTHONPATH": str(tmp_path)})
    assert worker.run(python("pass"), preload=None).state == "Succeeded"
    assert "new interpreters" not in worker.log


def test_a_dead_warm_process_is_replaced_and_running_ranks_do_not_notice(worker):
    (worker.folder / "mark.py").write_text("import os; print('warm', os.getpid())")
    worker.start(
        python("import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)"), preload=("mark",)
    )
    rank = worker.pid()
    os.kill(int(worker.printed(r"^warm (\d+)")[0]), signal.SIGKILL)
    worker.printed("^warm", 2)
    assert is_alive(rank)
    (worker.folder / "go").touch()
    assert worker.final().state == "Succeeded"
    worker.begin()
    assert worker.final().state == "Succeeded"


def test_a_request_that_dies_with_the_warm_process_is_made_again(worker):
    (worker.folder / "mark.py").write_text("import os; print('warm', os.getpid())")
    worker.prepare(python("print('ran')"), ranks=2, preload=("mark",))
    warm = int(worker.printed(r"^warm (\d+)")[0])
    os.kill(warm, signal.SIGSTOP)
    worker.begin()
    os.kill(warm, signal.SIGKILL)
    wait_for(lambda: not is_alive(warm))
    assert worker.final().state == "Succeeded"
    worker.printed("ran$", 2)


@pytest.mark.skipif(any(Path("/dev").glob("nvidia[0-9]*")), reason="this machine has a GPU")
@pytest.mark.parametrize(("simulated", "state"), [("", "Failed"), ("1", "Succeeded")])
def test_a_rank_that_asked_for_a_gpu_never_falls_back_quietly(new_worker, simulated, state):
    report = new_worker(env={names.GPUS_ENV: "2", names.SIMULATED_GPUS_ENV: simulated}).run(python("pass"))
    assert (report.state, report.failure and report.failure.reason) == (state, None if simulated else "NoGpu")


def test_only_this_interpreter_with_known_options_is_forked(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to(sys.executable)
    (tmp_path / "pyvenv.cfg").touch()
    assert parse_python([sys.executable, "-u", "x.py", "-m"]) == (("-u",), "script", "x.py", ("-m",))
    for command in (
        [tmp_path / "bin/python", "x.py"],
        [sys.executable, "-I", "x.py"],
        [sys.executable, "-m"],
    ):
        assert parse_python(command) is None
