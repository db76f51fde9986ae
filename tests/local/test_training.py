"""The real trainer, under `drawbar run`."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from drawbar_api.manifests import read_documents

ROOT = Path(__file__).parents[2]


def quickstart(steps, **workers):
    job = read_documents(ROOT / "examples/quickstart.yaml")[0]
    job["spec"]["workers"] |= workers
    job["spec"]["train"]["steps"] = steps
    job["spec"]["checkpoint"]["everySteps"] = 5
    return job


@pytest.mark.parametrize(
    "workers",
    [{"gpusPerWorker": 0, "ranksPerWorker": 2}, pytest.param({"gpusPerWorker": 1}, marks=pytest.mark.gpu)],
    ids=["cpu", "gpu"],
)
def test_it_recovers_from_a_killed_rank_and_ctrl_c_loses_no_step(start, workers):
    run = start(quickstart(10**6, count=1, **workers))
    device = "cuda" if workers["gpusPerWorker"] else "cpu"
    run.printed(f"on \\d {device} rank")
    run.printed("committed")
    os.kill(run.pid(0), signal.SIGKILL)
    run.printed("(?s)resumed at step.*committed")
    run.process.send_signal(signal.SIGINT)
    stopped = run.status(1)
    step = stopped["checkpoint"]["step"]
    assert (stopped["phase"], stopped["progress"]["step"]) == ("Suspended", step)
    assert stopped["restarts"]["reasons"] == {"Killed": 1, "Suspended": 1}

    finished = start(quickstart(step + 20, count=1, **workers)).status(0)
    assert finished["resumedFrom"] == stopped["checkpoint"]["path"]
    assert finished["checkpoint"]["step"] == step + 20
    assert float(finished["progress"]["loss"]) < 5  # an untrained model of bytes has 5.55


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installation_outside_the_checkout_trains_the_quickstart(start, tmp_path, source):
    pip, venv = [sys.executable, "-m", "pip"], tmp_path / "venv"
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        # A repository of the files as they are now, committed or not.
        copy = tmp_path / "repository"
        for folder in ("cli", "crds", "operator", "trainer-image"):
            shutil.copytree(ROOT / folder, copy / folder)
        for file in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
            shutil.copy(ROOT / file, copy)
        git = [
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
            "-c",
            "commit.gpgsign=false",
        ]
        for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
            call(*git, *words, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    call(*pip, "--python", venv / "bin/python", "install", "--no-deps", requirement)
    # Lends torch and the rest. The .pth files in that folder, which lead to the checkout, are not read.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert call(venv / "bin/python", "-c", "import sys; print(sys.path)").count(f"{ROOT}/trainer-image") == 0

    run = start(quickstart(6, count=1), "--simulate-gpus", program=[venv / "bin/drawbar"])
    assert run.status(0)["checkpoint"]["step"] == 6
    assert (tmp_path / "volume/default/quickstart/model/config.json").exists()
