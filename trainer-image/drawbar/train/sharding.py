"""Chooses how the model is divided among the ranks. Pure."""

import math
from collections.abc import Sequence
from typing import Literal

from drawbar import FatalError
from drawbar.checkpoint.boxes import Shape

Sharding = Literal["Replicate", "Full", "Hybrid"]

# The weight, its gradient and AdamW's two moments are all fp32, in mixed precision too.
BYTES_PER_PARAMETER = 16
# The rest is left to activations, gathered blocks and the allocator.
_SHARE_FOR_STATE = 0.5
# A cut along any dimension but the first costs a copy in each collective, so some padding is cheaper.
_TOLERATED_PADDING = 0.1


def shard_dimension(shape: Shape, shards: int) -> int:
    """The first, but for a stack such as 8 experts, of which 64 ranks would each keep room for one."""
    if len(shape) < 3 or -shape[0] % shards <= shape[0] * _TOLERATED_PADDING:
        return 0
    # FSDP2 pads no other dimension.
    return next((dimension for dimension, size in enumerate(shape) if size % shards == 0), 0)


def padding(shapes: Sequence[Shape], shards: int) -> int:
    """The elements that FSDP2 adds to weights of these shapes, to give each rank as many."""
    cut_in_rows = (shape for shape in shapes if shape and shard_dimension(shape, shards) == 0)
    return sum(-shape[0] % shards * math.prod(shape[1:]) for shape in cut_in_rows)


def choose_sharding(
    asked: Sharding | Literal["Auto"],
    parameters: int,
    memory: int,
    world_size: int,
    worker_size: int,
    shapes: Sequence[Shape] = (),
) -> Sharding:
    """Auto takes the least communication that leaves half of a rank's `memory` free."""

    def need(shards: int) -> float:
        return (parameters + padding(shapes, shards)) * BYTES_PER_PARAMETER / shards

    shards: dict[Sharding, int] = {"Replicate": 1, "Hybrid": worker_size, "Full": world_size}
    roomy = [mode for mode, count in shards.items() if need(count) <= memory * _SHARE_FOR_STATE]
    chosen: Sharding = next(iter(roomy), "Full") if asked == "Auto" else asked
    if need(shards[chosen]) > memory:
        advice = "use more ranks or more memory"
        if need(world_size) <= memory:
            advice = "set train.sharding to Full"
        elif parameters * BYTES_PER_PARAMETER / world_size <= memory:
            advice = f"its weights do not divide evenly among {world_size} ranks"
            fitting = (size for size in _sizes_near(world_size, worker_size) if need(size) <= memory)
            if size := next(fitting, None):
                advice += f"; with sharding Full they fit on {size}"
        raise FatalError(
            "ModelTooLarge",
            f"{parameters:,} parameters with their gradients and optimizer state take "
            f"{need(shards[chosen]) / 2**30:.1f} GiB on each rank with sharding {chosen}, "
            f"and a rank has {memory / 2**30:.1f} GiB: {advice}",
        )
    if shards[chosen] == 1:
        return "Replicate"
    return "Full" if shards[chosen] == world_size else chosen


def _sizes_near(world_size: int, worker_size: int) -> list[int]:
    """Of whole workers, the nearest first."""
    sizes = range(worker_size, 2 * world_size + 1, worker_size)
    return sorted(sizes, key=lambda size: (abs(size - world_size), -size))
