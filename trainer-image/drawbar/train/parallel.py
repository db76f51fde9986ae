"""Gives a skeleton its memory, spread over the ranks with DDP or FSDP2."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

from drawbar.train.ranks import Ranks
from drawbar.train.replicas import Replica
from drawbar.train.sharding import Sharding, shard_dimension
from drawbar.train.skeleton import allocate, separable_blocks


def distribute(model: Any, sharding: Sharding, ranks: Ranks, bf16: bool) -> nn.Module:
    """The module to call. The weights have no values yet."""
    return _replicate(model, ranks) if sharding == "Replicate" else _shard(model, sharding, ranks, bf16)


def _replicate(model: nn.Module, ranks: Ranks) -> nn.Module:
    allocate(model, ranks.device)
    model.to(ranks.device)
    return model if ranks.world_size == 1 else Replica(model)


def _shard(model: nn.Module, sharding: Sharding, ranks: Ranks, bf16: bool) -> nn.Module:
    layout = {"shard": ranks.world_size}
    if sharding == "Hybrid":
        layout = {"replicate": ranks.world_size // ranks.worker_size, "shard": ranks.worker_size}
    mesh = init_device_mesh(ranks.device.type, tuple(layout.values()), mesh_dim_names=tuple(layout))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if bf16 else MixedPrecisionPolicy()

    def cut(parameter: nn.Parameter) -> Shard:
        return Shard(shard_dimension(parameter.shape, layout["shard"]))

    for unit in [*separable_blocks(model), model]:
        allocate(unit, ranks.device)
        fully_shard(unit, mesh=mesh, mp_policy=policy, shard_placement_fn=cut)
    return model


@contextlib.contextmanager
def accumulating(model: nn.Module, more_to_come: bool) -> Iterator[None]:
    """Puts off the all-reduce until a step's last pass. Shards are reduced in each, to stay small."""
    if isinstance(model, FSDPModule):
        model.set_requires_all_reduce(not more_to_come)
    with (
        model.no_sync()
        if more_to_come and isinstance(model, DistributedDataParallel)
        else contextlib.nullcontext()
    ):
        yield
