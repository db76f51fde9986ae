"""Whether the host has room for a background save's copy. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence

# The share of a copy that must stay free beside it. On a CPU, a step with small batches takes about 0.6.
_MARGIN_BESIDE_A_GPU = 0.1
_MARGIN_ON_A_CPU = 0.75
_LEAST_MARGIN = 256 << 20


def rooms(free_by_rank: Sequence[Mapping[str, int]]) -> list[int | None]:
    """What each rank may take, given the free bytes in its pools: they all copy at once. None if unknown."""
    sharing = Counter(pool for pools in free_by_rank for pool in pools)
    return [
        min((free // sharing[pool] for pool, free in pools.items()), default=None) for pools in free_by_rank
    ]


def needed_for_copy(size: int, on_gpu: bool) -> int:
    return size + max(_LEAST_MARGIN, int(size * (_MARGIN_BESIDE_A_GPU if on_gpu else _MARGIN_ON_A_CPU)))
