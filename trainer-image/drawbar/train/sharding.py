"""Chooses how the model is divided among the ranks. Pure."""

from typing import Literal

from drawbar import FatalError

Sharding = Literal["Replicate", "Full", "Hybrid"]

# The weight, its gradient and AdamW's two moments are all fp32, in mixed precision too.
BYTES_PER_PARAMETER = 16
# The rest is left to activations, gathered blocks and the allocator.
_SHARE_FOR_STATE = 0.5


def choose_sharding(
    asked: Sharding | Literal["Auto"], parameters: int, memory: int, world_size: int, worker_size: int
) -> Sharding:
    """Auto takes the least communication that leaves half of a rank's `memory` free."""
    shards: dict[Sharding, int] = {"Replicate": 1, "Hybrid": worker_size, "Full": world_size}
    need = {mode: parameters * BYTES_PER_PARAMETER / count for mode, count in shards.items()}
    roomy = [mode for mode in shards if need[mode] <= memory * _SHARE_FOR_STATE]
    chosen: Sharding = next(iter(roomy), "Full") if asked == "Auto" else asked
    if need[chosen] > memory:
        advice = "set train.sharding to Full" if need["Full"] <= memory else "use more ranks or more memory"
        raise FatalError(
            "ModelTooLarge",
            f"{parameters:,} parameters with their gradients and optimizer state take "
            f"{need[chosen] / 2**30:.1f} GiB on each rank with sharding {chosen}, "
            f"and a rank has {memory / 2**30:.1f} GiB: {advice}",
        )
    if shards[chosen] == 1:
        return "Replicate"
    return "Full" if shards[chosen] == world_size else chosen
