"""An agent's end of the link, played by the test inside the rank's own process, and a small model."""

import contextlib
import dataclasses
import os
import socket
import time

import torch
import torch.distributed as dist
from torch import nn

from drawbar import link
from drawbar_api import wire
from tests.ranks import preload

preload("drawbar.run", "drawbar.checkpoint.checkpointer", "torchdata.stateful_dataloader")


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)
    return value


def checkpointing(root, **changes):
    fields = {"folder": "team/job", "job": "team/job", "job_uid": "uid-1", "job_created": 1000}
    return wire.Checkpointing(root=str(root), **fields | changes)


class Agent:
    def __init__(self, settings=None, **orders):
        self._end, self._ranks_end = socket.socketpair()
        self._reader = link.RankReader()
        self.orders = link.Orders(settings, **orders)
        self._end.sendall(wire.encode(self.orders))
        self._end.setblocking(False)

    def __enter__(self):
        self.link = link._links[os.getpid()] = link.Link(self._ranks_end)
        return self

    def __exit__(self, *_):
        self.state  # noqa: B018
        link._links.clear()
        self._end.close()

    def order(self, **changes):
        """Returns once the rank has heard."""
        self.orders = dataclasses.replace(self.orders, **changes)
        self._end.sendall(wire.encode(self.orders))
        until(lambda: self.link.orders == self.orders)

    @property
    def state(self):
        with contextlib.suppress(OSError):
            while data := self._end.recv(1 << 20):
                self._reader.feed(data)
        return self._reader.state


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 13), nn.Dropout(0.2), nn.Tanh(), nn.Linear(13, 13), nn.Linear(13, 1))


class Training:
    """Each rank draws its batches from the generators, so weights match only if those were restored."""

    def __init__(self, wrap=None, model=None):
        model = model or network()
        self.model = wrap(model) if wrap else model
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        torch.manual_seed(1 + rank())

    def step(self, inputs=None):
        loss = self.model(torch.randn(4, 7) if inputs is None else inputs).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def weights(self):
        whole = (getattr(each, "full_tensor", each.detach)() for each in self.model.state_dict().values())
        return [number for each in whole for number in each.flatten().tolist()]


def ddp(model):
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def fsdp(model):
    from torch.distributed.fsdp import fully_shard

    for layer in model:
        if isinstance(layer, nn.Linear):
            fully_shard(layer)
    return fully_shard(model)
