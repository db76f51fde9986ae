"""The example scripts as they are, under a real agent, through the barrier of a drain."""

import json
import re
import sys
import tempfile
from pathlib import Path

import pytest

from drawbar_api import wire
from tests.agent.harness import Worker, wait_for

SCRIPTS = Path(__file__).parents[2] / "examples/scripts"
STEPS = 36  # more than an epoch

# One command for all scripts, so that they share a warm process, whose imports take seconds.
RUN_SCRIPT = """
import json, pathlib, runpy, sys
sys.argv = json.loads(pathlib.Path("argv").read_text())
runpy.run_path(sys.argv[0], run_name="__main__")
"""
IMPORTS = (
    "drawbar.integrations.lightning",
    "drawbar.integrations.transformers",
    "transformers.models.llama.modeling_llama",
    "torchdata.stateful_dataloader",
)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def worker(request):
    ranks, gpus = (2, "") if request.param == "cpu" else (1, "0")
    with tempfile.TemporaryDirectory() as folder:
        worker = Worker(Path(folder), env={"CUDA_VISIBLE_DEVICES": gpus})
        worker.prepare((sys.executable, "-c", RUN_SCRIPT), ranks=ranks, preload=IMPORTS)
        worker.first_ranks_prefix = "[rank 0] " if ranks > 1 else ""
        yield worker
        worker.close()


def attempt(worker, script, root, drain=False):
    """Returns the last report, and what the script printed."""
    argv = [str(SCRIPTS / script), f"--steps={STEPS}", f"--sleep={0.4 if drain else 0}"]
    (worker.folder / "argv").write_text(json.dumps(argv))
    before = len(worker.log)
    worker.direct(
        attempt=None, barrier=None, checkpointing=wire.Checkpointing(str(root), "j", "a/j", "uid", 0)
    )
    worker.begin()
    if drain:
        worker.stepping()
        worker.direct(barrier=wire.Barrier(script, stop=True))
    report = worker.final()
    assert report.state == ("Stopped" if drain else "Succeeded"), worker.log[before:]
    last_words = "stopped as planned" if drain else "finished with weights"
    wait_for(lambda: last_words in worker.log[before:])
    printed = rf"^{re.escape(worker.first_ranks_prefix)}((?:step|finished) .*)"
    return report, re.findall(printed, worker.log[before:], re.MULTILINE)


@pytest.mark.parametrize("script", ["run_loop.py", "hf_trainer.py", "lightning_trainer.py"])
def test_a_drain_repeats_no_step_and_changes_no_weight(worker, tmp_path, script):
    _, undisturbed = attempt(worker, script, tmp_path / "undisturbed")
    stopped, first = attempt(worker, script, tmp_path, drain=True)
    resumed, second = attempt(worker, script, tmp_path)
    assert len(undisturbed) == STEPS + 1
    assert first + second == undisturbed
    assert 0 < len(first) == stopped.commit.step == resumed.resumed.step < STEPS
