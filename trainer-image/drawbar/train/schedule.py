"""A step's sequences, each rank's share of them, and its learning rate. Pure: there is no state to save."""

import hashlib
import math
from collections.abc import Sequence
from typing import TypeVar

from drawbar_api.train import Optimizer

T = TypeVar("T")


def draw(*keys: object) -> int:
    """63 random bits that depend on the keys alone, whatever the versions of numpy and torch."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest(), "little") >> 1


def shuffled(position: int, count: int, seed: int, epoch: int) -> int:
    """The item at `position` in an epoch's permutation of `count` items, which is never stored.

    A Feistel network permutes the numbers below a power of four; it is applied until one is in range.
    """
    bits = ((count - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = position >> bits, position & mask
        for turn in range(4):
            left, right = right, left ^ (draw(seed, epoch, turn, right) & mask)
        position = left << bits | right
        if position < count:
            return position


def passes(items: Sequence[T], rank: int, world_size: int, micro_batch: int | None) -> list[Sequence[T]]:
    """A rank's share of the items, cut into forward passes.

    Every rank gets the same number of passes, because they communicate in each. So one may be empty.
    """
    largest_share = -(-len(items) // world_size)
    size = micro_batch or largest_share
    share = items[rank::world_size]
    return [share[start : start + size] for start in range(0, largest_share, size)]


def spread(count: int, limit: int) -> list[int]:
    """At most `limit` of `count` items, evenly spaced."""
    taken = min(count, limit)
    return [index * count // taken for index in range(taken)]


def learning_rate(step: int, steps: int, optimizer: Optimizer) -> float:
    """A linear rise to the peak, then half a cosine that reaches the floor at the last step."""
    peak, warmup = optimizer.learning_rate, optimizer.warmup_steps
    if step < warmup:
        return peak * (step + 1) / warmup
    floor = peak / 10 if optimizer.min_learning_rate is None else optimizer.min_learning_rate
    progress = (step - warmup) / max(1, steps - 1 - warmup)
    return floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2
