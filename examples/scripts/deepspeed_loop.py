"""DeepSpeed under `drawbar.Run`: it writes and reads its own files. It needs no network and no GPU.

torchrun --nproc-per-node 2 deepspeed_loop.py --directory checkpoints
"""

import argparse
import hashlib
import time

import deepspeed
import torch
from torch import nn

import drawbar

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--sleep", type=float, default=0, help="seconds to add to each step")
parser.add_argument("--directory", help="for checkpoints, outside a TrainingJob")
args = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=0.01),
    config={"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 2}},
)
torch.manual_seed(1 + engine.global_rank)

with drawbar.Run(
    save=engine.save_checkpoint, load=engine.load_checkpoint, directory=args.directory, every_steps=20
) as run:
    for step in run.steps(args.steps):
        x = torch.randn(8, 16, device=engine.device)
        loss = nn.functional.mse_loss(engine(x), x.sin().sum(dim=1, keepdim=True))
        engine.backward(loss)
        engine.step()
        time.sleep(args.sleep)
        run.report(loss=loss)
        if engine.global_rank == 0:
            print(f"step {step + 1} loss {loss.item():.6f}", flush=True)

if engine.global_rank == 0:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
    print(f"finished with weights {hashlib.sha256(weights).hexdigest()[:16]}", flush=True)
