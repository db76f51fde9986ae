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
# In bytes. A trial would be too large a part of a smaller save or load.
SMALLEST = 1 << 30
# The faster pace goes on for this many times as long as a trial of the other would take.
PATIENCE = 24
# A shallow queue earns that by doubling, as it can be several times slower if chosen during a stall.
FIRST_PATIENCE = 3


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
        self._shallow_patience = FIRST_PATIENCE

    def record(self, size: int, seconds: float) -> None:
        """Takes one window at the present pace, and may change that."""
        before, self._last_rate = self._last_rate, size / max(seconds, 1e-9)
        self._seconds += seconds
        # One slow window is mostly a hiccup, so the deep queue, which is the safe one, always gets two.
        if not self._other or (self.pace == self._deep and not before):
            return
        rate = max(before, self._last_rate)
        trials = self._seconds * self._other_rate / self._other.trial
        if self.pace == self._deep:
            if rate >= FAST and (rate < self._other_rate or trials > PATIENCE):
                self._change(self._other, rate)
        elif rate < self._other_rate:
            self._shallow_patience = FIRST_PATIENCE
            self._change(self._other, rate)
        elif trials > self._shallow_patience:
            self._shallow_patience = min(2 * self._shallow_patience, PATIENCE)
            self._change(self._other, rate)

    def _change(self, pace: Pace, rate: float) -> None:
        self.pace, self._other, self._other_rate = pace, self.pace, rate
        self._last_rate = self._seconds = 0.0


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
