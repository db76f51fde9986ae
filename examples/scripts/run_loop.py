"""A plain PyTorch loop under `drawbar.Run`. It needs no network and no GPU.

python run_loop.py --directory checkpoints
torchrun --nproc-per-node 2 run_loop.py --directory checkpoints
"""

import argparse
import hashlib
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import drawbar

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--sleep", type=float, default=0, help="seconds to add to each step")
parser.add_argument("--directory", help="for checkpoints, outside a TrainingJob")
args = parser.parse_args()

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    dist.init_process_group("gloo")

torch.manual_seed(0)
inputs = torch.randn(512, 16)
data = TensorDataset(inputs, inputs.sin().sum(dim=1, keepdim=True))
sampler = StatefulDistributedSampler(data, num_replicas=ranks, rank=rank)
loader = StatefulDataLoader(data, batch_size=8, sampler=sampler)

model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
if ranks > 1:
    # Without find_unused_parameters, DDP on three or more ranks does not resume bit for bit.
    model = DistributedDataParallel(model, find_unused_parameters=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def batches_from(epoch):
    while True:
        sampler.set_epoch(epoch)
        yield from loader
        epoch += 1


class Epoch:
    """A loader's state does not hold its sampler's epoch, so that is kept beside it."""

    def state_dict(self):
        return {"epoch": sampler.epoch}

    def load_state_dict(self, state):
        sampler.set_epoch(state["epoch"])


with drawbar.Run(
    model=model, optimizer=optimizer, epoch=Epoch(), loader=loader, directory=args.directory, every_steps=20
) as run:
    batches = batches_from(sampler.epoch)
    for step in run.steps(args.steps):
        x, y = next(batches)
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(args.sleep)
        run.report(loss=loss)
        if rank == 0:
            print(f"step {step + 1} loss {loss.item():.6f}", flush=True)

if rank == 0:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print(f"finished with weights {hashlib.sha256(weights).hexdigest()[:16]}", flush=True)
if ranks > 1:
    dist.destroy_process_group()
