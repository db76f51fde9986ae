"""A tool's rate against the disk's own, over many rounds.

A virtual disk varies by a third from turn to turn. A few rounds cannot tell 0.8 of its rate from 1.0, and
the best of its settings is then mostly the luckiest.
"""

import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from drawbar.checkpoint.rate import measure_rate

MIB = 1 << 20
# The disk is credited with the best of these: transfers at once, and their size.
DISK_SETTINGS = ((1, 8 * MIB), (8, 8 * MIB), (2, 32 * MIB))
DISKS = {f"disk, {lanes} x {chunk // MIB} MiB": (lanes, chunk) for lanes, chunk in DISK_SETTINGS}
_RESAMPLINGS = 2000

Player = TypeVar("Player")
# Gives the seconds of each thing that it times, such as a "save" and a "load".
Turn = Callable[[], dict[str, float]]
# The seconds of one of those in one round, by the name of whose turn it was.
Round = Mapping[str, float]


class Share(NamedTuple):
    """Of the disk's rate. Nine in ten resamplings of the rounds lie from `low` to `high`."""

    value: float
    low: float
    high: float


def disk_turns(folder: Path, size: int) -> dict[str, Turn]:
    def turn(lanes: int, chunk: int) -> dict[str, float]:
        rate = measure_rate(folder, size, lanes, chunk)
        os.sync()
        return {"save": size / rate.write, "load": size / rate.read}

    return {name: partial(turn, *setting) for name, setting in DISKS.items()}


def orders(players: Iterable[Player]) -> Iterator[tuple[Player, ...]]:
    """One for each round. A disk is slower after a burst of writes, so none comes again before all have."""
    possible = list(itertools.permutations(players))
    random.Random(0).shuffle(possible)
    return itertools.cycle(possible)


def play(
    turns: Mapping[str, Turn], least: int, seconds: float = 0, clock: Callable[[], float] = time.monotonic
) -> dict[str, list[Round]]:
    """Whole rounds, each in a new order, until there are `least` and `seconds` have passed."""
    order, deadline = orders(turns), clock() + seconds
    rounds: list[dict[str, dict[str, float]]] = []
    while len(rounds) < least or clock() < deadline:
        rounds.append({name: turns[name]() for name in next(order)})
    timed = next(iter(rounds[0].values()))
    return {what: [{name: each[name][what] for name in turns} for each in rounds] for what in timed}


def medians(rounds: Sequence[Round]) -> dict[str, float]:
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


def share_of_disk(rounds: Sequence[Round], tool: str) -> Share:
    """Every other name in the rounds is a setting of the disk."""

    def share(some: Sequence[Round]) -> float:
        times = medians(some)
        ours = times.pop(tool)
        return min(times.values()) / ours

    chance = random.Random(0)
    resampled = [share(chance.choices(rounds, k=len(rounds))) for _ in range(_RESAMPLINGS)]
    low, *_, high = statistics.quantiles(resampled, n=20)
    return Share(share(rounds), low, high)
