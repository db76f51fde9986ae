"""Data-parallel training that ends with the same bits on 1, 2 or 3 ranks, so that chaos may resize it.

Each step has six shares, whose gradients are gathered and added in order. `kill-saving-R` kills rank R
once its shard has appeared, and `kill-restoring-R` while its state is being loaded.
"""

import threading
import time

import steering
import torch
import torch.distributed as dist
from torch.nn.utils import parameters_to_vector

import drawbar

SHARES = 6


class Tripwire:
    def state_dict(self):
        return {"set": True}

    def load_state_dict(self, state):
        if steering.struck("kill-restoring"):
            steering.die()


def die_mid_save(folder):
    while not (steering.CONTROL / f"kill-saving-{rank}").exists():
        time.sleep(0.05)
    while not any(folder.glob("epoch-*/writing/*/*.safetensors")):
        time.sleep(0.001)
    if steering.struck("kill-saving"):
        steering.die()


def gradient(step, share):
    inputs = torch.randn(4, 16, generator=torch.Generator().manual_seed(step * SHARES + share))
    loss = (model(inputs).squeeze(1) - inputs[:, 0] * inputs[:, 1]).square().mean()
    return parameters_to_vector(torch.autograd.grad(loss / SHARES, parameters))


dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.set_num_threads(1)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
# Makes a save long enough to be struck in.
model.register_buffer("ballast", torch.randn(2**19))
parameters = list(model.parameters())
optimizer = torch.optim.AdamW(parameters, lr=1e-2)

with drawbar.Run(model=model, optimizer=optimizer, tripwire=Tripwire()) as run:
    threading.Thread(target=die_mid_save, args=(run.directory,), daemon=True).start()
    for step in run.steps(steering.STEPS):
        steering.before_step(step)
        own = torch.stack(
            [gradient(step, share) for share in torch.arange(SHARES).chunk(ranks)[rank].tolist()]
        )
        everyone = [torch.empty_like(own) for _ in range(ranks)]
        dist.all_gather(everyone, own)
        total = torch.cat(everyone).sum(0).split([parameter.numel() for parameter in parameters])
        for parameter, piece in zip(parameters, total, strict=True):
            parameter.grad = piece.view_as(parameter)
        optimizer.step()
        steering.after_step(step)

steering.publish(model)
dist.destroy_process_group()
