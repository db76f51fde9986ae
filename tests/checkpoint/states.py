"""States to save, and an exact comparison."""

from collections import deque
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn


def random_tensor(shape, dtype=torch.float32, seed=0):
    """Any bit pattern at all, NaNs included."""
    generator = torch.Generator().manual_seed(seed)
    count = torch.Size(shape).numel() * dtype.itemsize
    raw = torch.randint(2 if dtype == torch.bool else 256, (count,), dtype=torch.uint8, generator=generator)
    return raw.view(dtype).reshape(shape) if count else torch.empty(shape, dtype=dtype)


def bits(tensor):
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def frozen(value):
    """Something that compares equal only for the same types, shapes and bits."""
    if isinstance(value, torch.Tensor):
        return ("tensor", str(value.dtype), tuple(value.shape), bits(value))
    if isinstance(value, np.ndarray | np.generic):
        return (type(value), value.dtype.str, value.shape, value.tobytes())
    if isinstance(value, Mapping):
        return (type(value), {key: frozen(item) for key, item in value.items()})
    if isinstance(value, list | tuple | deque):
        return (type(value), getattr(value, "maxlen", None), [frozen(item) for item in value])
    return (type(value), value if isinstance(value, set | frozenset) else repr(value))


class Net(nn.Module):
    """Has tied weights, a parameter that is never used, and sizes that no world size divides."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, 7)
        self.module = nn.Sequential(nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 2), nn.Linear(2, 7))
        self.unused = nn.Parameter(torch.randn(3))
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(7))

    def forward(self, tokens):
        return self.head(self.module(self.embed(tokens)) * self.scale)


def train(model, optimizer, steps, first=0):
    device = next(model.parameters()).device
    for step in range(first, first + steps):
        tokens = torch.randint(11, (4,), generator=torch.Generator().manual_seed(step)).to(device)
        nn.functional.cross_entropy(model(tokens), tokens).backward()
        optimizer.step()
        optimizer.zero_grad()


def training_state(model, optimizer):
    """The weights and the optimizer's state, whole and by name, found without Drawbar's help."""
    bare = getattr(model, "_orig_mod", model)
    bare = bare.module if isinstance(bare, nn.parallel.DistributedDataParallel) else bare
    weights = {name: frozen(value) for name, value in bare.state_dict().items()}
    moments = {
        name: {key: frozen(value) for key, value in sorted(optimizer.state[parameter].items())}
        for name, parameter in bare.named_parameters()
        if optimizer.state.get(parameter)
    }
    settings = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    return weights, moments, settings


class Box:
    """The least that counts as an object with state."""

    def __init__(self, content=None):
        self.content = content

    def state_dict(self):
        return {"content": self.content}

    def load_state_dict(self, state):
        self.content = state["content"]
