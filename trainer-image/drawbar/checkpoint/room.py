"""Shares out the host's free memory among the ranks that will each make a copy of their shard. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Page cache counts as free, and the code that runs is part of it.
_RESERVE = 256 << 20
# A step on a CPU also needs activations and gathered weights. With small batches they are about as large.
_STEP_PER_GRADIENT = 2


class Demand(NamedTuple):
    free: Mapping[str, int]  # in each pool that the rank draws on
    holds: int  # the bytes of its state
    gradients: int  # the bytes of those that its next step will allocate on the host
    offloaded: int = 0  # the same, where the step itself runs on a GPU


def rooms(demands: Sequence[Demand]) -> list[int | None]:
    """What each rank may take, in proportion to its state. Negative if it lacks memory; None if unknown."""
    held, set_aside = Counter[str](), Counter[str]()
    for demand in demands:
        for pool in demand.free:
            held[pool] += demand.holds
            set_aside[pool] += demand.gradients * _STEP_PER_GRADIENT + demand.offloaded

    def share(demand: Demand, pool: str) -> int:
        return (demand.free[pool] - _RESERVE - set_aside[pool]) * demand.holds // max(1, held[pool])

    return [min((share(demand, pool) for pool in demand.free), default=None) for demand in demands]


def needed_for_copy(size: int) -> int:
    """A tenth more, for what else grows while the copy is kept."""
    return size + size // 10
