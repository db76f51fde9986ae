"""A small DDP run that tests steer through files in the job's control folder.

It dawdles, more so towards the end, until `hurry` appears: a test never races it to the last step.
`kill-R` and `hang-R` strike rank R once, and `slow-R` and `pause-R` for as long as they are there.
"""

import hashlib
import json
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

import drawbar

CONTROL = Path(os.environ["CONTROL"])
STEPS = int(os.environ.get("STEPS", 400))
PACE = float(os.environ.get("PACE", 0.1))
BATCH = 12

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
layers = [torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), find_unused_parameters=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)


def struck(fault):
    try:
        (CONTROL / f"{fault}-{rank}").rename(CONTROL / f"was-{fault}-{rank}")
    except FileNotFoundError:
        return False
    (CONTROL / "struck-at").write_text(str(time.time()))
    return True


def wait_for_a_batch_that_never_comes():
    time.sleep(3600)


with (
    drawbar.Run(model=model, optimizer=optimizer) as run,
    (CONTROL / f"steps-{rank}-{os.environ['DRAWBAR_ATTEMPT']}.jsonl").open("a", buffering=1) as log,
):
    for step in run.steps(STEPS):
        if struck("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        if struck("hang"):
            wait_for_a_batch_that_never_comes()
        while (CONTROL / f"pause-{rank}").exists():
            (CONTROL / f"paused-{rank}").touch()
            time.sleep(0.05)
        if not (CONTROL / "hurry").exists():
            time.sleep(PACE * STEPS / (STEPS - step) * (4 if (CONTROL / f"slow-{rank}").exists() else 1))
        inputs = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(step))[rank::ranks]
        loss = (model(inputs).squeeze(1) - inputs[:, 0] * inputs[:, 1]).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.report(loss=loss, tokens=len(inputs))
        entry = {"attempt": int(os.environ["DRAWBAR_ATTEMPT"]), "step": step + 1, "time": time.time()}
        print(json.dumps(entry), file=log)

if rank == 0:
    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    (CONTROL / "weights").write_text(hashlib.sha256(weights).hexdigest())
dist.destroy_process_group()
