"""Failures under `drawbar run` of two ranks that share one GPU, and wait for each other inside NCCL."""

import pytest

from tests.local.harness import manifest
from tests.ranks import sharing_one_gpu

pytestmark = pytest.mark.gpu

SCRIPT = f"""
import os, sys, time, torch, drawbar
rank, fault = int(os.environ["RANK"]), sys.argv[1]
os.environ.update({[sharing_one_gpu(0), sharing_one_gpu(1)]}[rank])
torch.distributed.init_process_group("nccl")
torch.manual_seed(rank)
layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.5)).cuda()
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters())

def stuck_here():
    time.sleep(600)

with drawbar.Run(model=model, optimizer=optimizer) as run:
    for step in run.steps(12):
        if (rank, step, os.environ["DRAWBAR_ATTEMPT"]) == (1, 9, "1"):
            {{"Killed": lambda: os.kill(os.getpid(), 9), "Hang": stuck_here, "none": int}}[fault]()
        loss = model(torch.randn(4, 8, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.report(loss=loss.item())
print("weights", layers[0].weight.tolist())
torch.distributed.destroy_process_group()
"""


def job(name, fault):
    spec = {
        "command": ["python", "train.py", fault],
        "workers": {"count": 1, "gpusPerWorker": 1, "ranksPerWorker": 2},
        "checkpoint": {"claimName": "local", "everySteps": 4},
        "recovery": {"hangTimeout": "15s"},
    }
    return manifest(**spec) | {"metadata": {"name": name}}


@pytest.mark.parametrize("fault", ["Killed", "Hang"])
def test_the_rank_at_fault_is_named_and_the_job_ends_with_the_same_weights(start, tmp_path, fault):
    (tmp_path / "train.py").write_text(SCRIPT)
    calm, troubled = start(job("calm", "none")), start(job("troubled", fault))
    status = troubled.status(0)
    assert status["restarts"]["reasons"] == {fault: 1}
    assert ": rank 1 " in status["lastInterruption"]["message"]
    assert status["resumedFrom"]
    assert calm.status(0)["attempt"] == 1
    assert troubled.printed("weights (.*)") == calm.printed("weights (.*)")
