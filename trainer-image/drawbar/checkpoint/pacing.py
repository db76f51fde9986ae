"""Chooses how much data is in flight, by the rates that a save or a load has just had.

Deep queues keep distant storage busy. But when storage is so fast that memory holds it back, a few small
buffers can be faster, since they stay in the processor's cache. Which one wins can change within seconds.
"""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from drawbar.checkpoint.lanes import LANES


class Pace(NamedTuple):
    chunk: int
    buffers: int
    transfers: int  # threads that wait for the disk
    copiers: int  # threads that copy and hash

    @property
    def window(self) -> int:
        """The bytes over which a rate is taken."""
        return 8 * self.chunk

    @property
    def trial(self) -> int:
        """The bytes that must move before the first rate is known."""
        return self.buffers * self.chunk + self.window


# Four buffers are with the disk, while the others are filled or emptied.
DEEP = Pace(chunk=16 << 20, buffers=7, transfers=LANES, copiers=LANES)
SHALLOW = Pace(chunk=4 << 20, buffers=3, transfers=2, copiers=1)
# In bytes a second. Below this, it is not memory that holds the storage back.
FAST = 2 << 30
# The faster pace goes on for this many times as long as a trial of the other would take.
PATIENCE = 24


class Stretch(NamedTuple):
    """Bytes of the shard of one rank."""

    rank: int
    offset: int
    size: int


class Pacer:
    """For one direction on one volume. With no `shallow`, the pace never changes."""

    def __init__(self, deep: Pace, shallow: Pace | None = None) -> None:
        self.pace = self._deep = deep
        self._other = shallow
        self._other_rate = math.inf  # so that it is tried
        self._last_rate = 0.0
        self._seconds = 0.0

    def record(self, size: int, seconds: float) -> None:
        """Takes one window at the present pace, and may change that."""
        latest = size / max(seconds, 1e-9)
        # One slow window is mostly a hiccup.
        rate, self._last_rate = max(latest, self._last_rate), latest
        self._seconds += seconds
        if self._other and self._should_try(self._other, rate):
            self.pace, self._other, self._other_rate = self._other, self.pace, rate
            self._last_rate = self._seconds = 0.0

    def _should_try(self, other: Pace, rate: float) -> bool:
        if rate < FAST:
            return other == self._deep
        return self._other_rate > rate or self._seconds > PATIENCE * other.trial / self._other_rate


def legs(
    stretches: Iterable[Stretch], pacer: Pacer, clock: Callable[[], float] = time.perf_counter
) -> Iterator[tuple[Pace, Iterator[Stretch]]]:
    """Cuts the stretches into transfers, in runs that each have one pace.

    Take a transfer only when a buffer is free for it: the times between them give the rate.
    """
    waiting = deque(stretches)

    def cut(chunk: int) -> Iterator[Stretch]:
        while waiting:
            rank, offset, size = waiting.popleft()
            if size > chunk:
                waiting.appendleft(Stretch(rank, offset + chunk, size - chunk))
            yield Stretch(rank, offset, min(size, chunk))

    def leg(pace: Pace) -> Iterator[Stretch]:
        transfers = cut(pace.chunk)
        # These find their buffers free, so they say nothing about the rate.
        yield from itertools.islice(transfers, pace.buffers)
        began, moved = clock(), 0
        for transfer in transfers:
            yield transfer
            moved += transfer.size
            if moved >= pace.window:
                now = clock()
                pacer.record(moved, now - began)
                if pacer.pace != pace:
                    return
                began, moved = now, 0

    while waiting:
        yield pacer.pace, leg(pacer.pace)
