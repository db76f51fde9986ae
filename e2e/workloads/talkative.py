"""Reports every kind of figure, and says TEXT wherever a script can.

The file `crash` in its control folder makes rank 1 fail once, and `fatal` makes it fail for good.
"""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

import drawbar

CONTROL, TEXT = Path(os.environ["CONTROL"]), os.environ["TEXT"]

dist.init_process_group("gloo")
print(f"attempt {os.environ['DRAWBAR_ATTEMPT']} says {TEXT}", flush=True)

with drawbar.Run(model=torch.nn.Linear(4, 4)) as run:
    for step in run.steps(1_000_000):
        dist.barrier()
        if dist.get_rank() == 1 and (CONTROL / "crash").exists():
            (CONTROL / "crash").unlink()
            raise RuntimeError(TEXT)
        if dist.get_rank() == 1 and (CONTROL / "fatal").exists():
            raise drawbar.FatalError("BadData", TEXT)
        time.sleep(0.1)
        run.report(loss=10 / (step + 1), validation_loss=2.5, tokens=100)
