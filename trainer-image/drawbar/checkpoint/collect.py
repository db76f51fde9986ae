"""Takes a state apart into JSON, which is captured at once, and tensors, which are copied later."""

import json
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from drawbar.checkpoint.errors import UnsupportedState
from drawbar.checkpoint.header import RESERVED_NAME
from drawbar.checkpoint.naming import ParameterNames, Unwrapper
from drawbar.checkpoint.optimizers import parameters_of
from drawbar.checkpoint.tensors import Local, Locator, local_part
from drawbar.checkpoint.values import Encoder, KeyPath, dotted, is_stateful


@dataclass
class Item:
    local: Local
    original: torch.Tensor
    key: str  # at the top level
    # DDP sends the first rank's buffers to all before each forward pass, so those are the ones that count.
    is_buffer: bool = False
    is_bytes: bool = False


@dataclass
class Collected:
    trees: dict[str, str] = field(default_factory=dict)  # as JSON text
    items: dict[str, Item] = field(default_factory=dict)
    per_rank_trees: dict[str, str] = field(default_factory=dict)
    per_rank_items: dict[str, Item] = field(default_factory=dict)
    # The identities of the tensors that nothing but an optimizer's step changes.
    optimized: set[Hashable] = field(default_factory=set)
    # Before the first step, a GPU's free memory includes what the training is going to need.
    trained: bool = False
    # The bytes of the gradients that the next backward pass will allocate on the host.
    coming_gradients: int = 0
    # Those that a GPU will compute and send there, as under FSDP2's CPU offload, are counted apart.
    offloaded_gradients: int = 0


def check_keys(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise UnsupportedState('the state must be a mapping with string keys, such as {"model": model}')


def collect(state: Mapping[str, Any], per_rank: Collection[str]) -> Collected:
    check_keys(state)
    if absent := [key for key in per_rank if key not in state]:
        raise UnsupportedState(f"per_rank names {absent}, which the state lacks")
    collector = _Collector(state)
    found = collector.found
    try:
        # Shared keys go first, so that what one rank has of its own cannot change their names.
        for key in (key for key in state if key not in per_rank):
            found.trees[key] = json.dumps(collector.encode(state[key], (key,)))
        collector.begin_per_rank()
        for key in per_rank:
            found.per_rank_trees[key] = json.dumps(collector.encode(state[key], (key,)))
    except RecursionError:
        raise UnsupportedState("the state contains itself, or is nested too deeply") from None
    return found


class _Collector(Encoder):
    def __init__(self, state: Mapping[str, Any]) -> None:
        self.found = Collected()
        self._items = self.found.items
        self._locate = Locator()
        self._parameter_names = ParameterNames(state)
        self._names: dict[Hashable, str] = {}
        self._buffers: set[int] = set()
        self._in_optimizer_state = False

    def begin_per_rank(self) -> None:
        self._items = self.found.per_rank_items
        self._names = {}

    def other(self, value: Any, path: KeyPath) -> Any:
        if isinstance(value, torch.Tensor):
            return {"gpu_tensor" if value.is_cuda else "tensor": self._tensor(value, path)}
        if isinstance(value, nn.Module):
            return self._module(value, path)
        if isinstance(value, Optimizer):
            return self._optimizer(value, path)
        if is_stateful(value):
            return self.encode(value.state_dict(), path)
        return super().other(value, path)

    def store_bytes(self, data: np.ndarray[Any, Any], path: KeyPath) -> str:
        tensor = torch.from_numpy(data if data.flags.writeable else data.copy())
        return self._add(Item(self._locate(tensor, path), tensor, path[0], is_bytes=True), path)

    def _tensor(self, tensor: torch.Tensor, path: KeyPath) -> str:
        local = self._locate(tensor, path)
        if local.distributed and self._items is self.found.per_rank_items:
            raise UnsupportedState(f"{dotted(path)} is a DTensor, which cannot be kept per rank")
        identity = local.identity
        if self._in_optimizer_state:
            self.found.optimized.add(identity)
        if identity not in self._names:
            is_buffer = local.tensor.data_ptr() in self._buffers
            self._names[identity] = self._add(Item(local, tensor, path[0], is_buffer), path)
        return self._names[identity]

    def _add(self, item: Item, path: KeyPath) -> str:
        name = dotted(path).encode(errors="backslashreplace").decode()
        while name in self.found.items or name in self.found.per_rank_items or name == RESERVED_NAME:
            name += "~"
        self._items[name] = item
        return name

    def _module(self, module: nn.Module, path: KeyPath) -> Any:
        buffers = map(local_part, module.buffers())
        self._buffers.update(
            each.data_ptr() for each in buffers if type(each) is torch.Tensor and each.numel()
        )
        unwrapped = Unwrapper(module)
        return self.mapping({unwrapped(key): value for key, value in module.state_dict().items()}, path)

    def _optimizer(self, optimizer: Optimizer, path: KeyPath) -> Any:
        packed = dict(optimizer.state_dict())
        groups = []
        names: dict[int, str | int] = {}
        for group, group_names in zip(
            packed["param_groups"], self._parameter_names.of(optimizer), strict=True
        ):
            names.update(zip(group["params"], group_names, strict=True))
            settings = {key: value for key, value in group.items() if key != "param_names"}
            groups.append({**settings, "params": group_names})
        parameters = parameters_of(optimizer)
        for parameter in parameters:
            local = self._locate(parameter, path)
            self.found.optimized.add(local.identity)
            if local.tensor.is_cpu and parameter.requires_grad and parameter.grad is None:
                if local.distributed and cast(Any, parameter).device_mesh.device_type != "cpu":
                    self.found.offloaded_gradients += local.tensor.nbytes
                else:
                    self.found.coming_gradients += local.tensor.nbytes
        self.found.trained |= bool(optimizer.state) or any(each.grad is not None for each in parameters)
        state = {names.get(index, index): value for index, value in packed.pop("state").items()}
        self._in_optimizer_state = True
        encoded_state = self.mapping(state, (*path, "state"))
        self._in_optimizer_state = False
        rest = self.mapping({**packed, "param_groups": groups}, path)
        return {"dict": [["state", encoded_state], *rest["dict"]]}
