"""Real training under `drawbar run`."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from drawbar_api.manifests import read_documents
from tests.local.harness import manifest

ROOT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip")

KNOWS_NOTHING_OF_DRAWBAR = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print("sum", total.item())
dist.destroy_process_group()
"""


@pytest.mark.parametrize(("launch", "program"), [("PerRank", "python"), ("PerPod", "torchrun")])
def test_a_torchrun_script_runs_unchanged(start, tmp_path, launch, program):
    (tmp_path / "train.py").write_text(KNOWS_NOTHING_OF_DRAWBAR)
    spec = {"launch": launch, "command": [program, "train.py"], "workers": {"count": 2}}
    run = start(manifest(**spec, recovery={"preload": []}))
    assert run.status(0)["attempt"] == 1
    assert run.printed(r"sum (\d+)") == ["3", "3"]


def quickstart(steps, workers):
    job = read_documents(ROOT / "examples/quickstart.yaml")[0]
    job["spec"]["workers"] |= {"count": 1} | workers
    job["spec"]["train"]["steps"] = steps
    job["spec"]["checkpoint"]["everySteps"] = 5
    return job


def killed_and_then_stopped(run, device):
    run.printed(f"on \\d {device} rank")
    run.printed("committed")
    os.kill(run.pid(0), signal.SIGKILL)
    run.printed("(?s)resumed at step.*committed")
    run.process.send_signal(signal.SIGINT)
    stopped = run.status(1)
    assert (stopped["phase"], stopped["progress"]["step"]) == ("Suspended", stopped["checkpoint"]["step"])
    assert stopped["restarts"]["reasons"] == {"Killed": 1, "Suspended": 1}
    return stopped["checkpoint"]


def check_it_finishes(run, saved):
    finished = run.status(0)
    assert (finished["resumedFrom"], finished["checkpoint"]["step"]) == (saved["path"], saved["step"] + 20)
    assert float(finished["progress"]["loss"]) < 5  # an untrained model of bytes has 5.55


@pytest.mark.gpu
def test_on_a_gpu_it_trains_recovers_from_a_killed_rank_and_loses_no_step_to_ctrl_c(start):
    workers = {"gpusPerWorker": 1}
    saved = killed_and_then_stopped(start(quickstart(10**6, workers)), "cuda")
    check_it_finishes(start(quickstart(saved["step"] + 20, workers)), saved)


def test_so_it_does_on_the_cpu_installed_from_the_wheel_and_then_from_git(start, tmp_path):
    workers = {"ranksPerWorker": 2}
    repository = repository_of_the_files_as_they_are(tmp_path / "repository")
    call(*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
    from_wheel = install(next(tmp_path.glob("*.whl")), tmp_path / "from-wheel")
    run = start(quickstart(10**6, workers), "--simulate-gpus", program=[from_wheel])
    from_git = install(f"git+{repository.as_uri()}", tmp_path / "from-git")
    saved = killed_and_then_stopped(run, "cpu")
    check_it_finishes(
        start(quickstart(saved["step"] + 20, workers), "--simulate-gpus", program=[from_git]), saved
    )
    assert (tmp_path / "volume/default/quickstart/model/config.json").exists()


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def repository_of_the_files_as_they_are(copy):
    for folder in ("cli", "crds", "operator", "trainer-image"):
        shutil.copytree(ROOT / folder, copy / folder)
    for file in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / file, copy)
    settings = ("user.name=test", "user.email=test@example.com", "commit.gpgsign=false")
    for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
        call("git", *(word for setting in settings for word in ("-c", setting)), *words, cwd=copy)
    return copy


def install(requirement, venv):
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    call(*PIP, "--python", venv / "bin/python", "install", "--no-deps", "--no-compile", requirement)
    # Lends torch and the rest. The .pth files in that folder, which lead to the checkout, are not read.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    found = call(venv / "bin/python", "-c", "import drawbar; print(drawbar.__file__)", cwd=venv)
    assert Path(found).is_relative_to(venv)
    return venv / "bin/drawbar"
