"""A job's weeks as stretches of training between interruptions, and how much of each stretch is kept."""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

PLANNED = "planned"


class Interruption(NamedTuple):
    time: float
    kind: str


class Stretch(NamedTuple):
    seconds: float
    ends_with_a_save: bool


class Saves(NamedTuple):
    """Seconds from the start of a save to its commit, and how many of those training loses."""

    seconds: float
    lost: float


def interruptions(counts: Mapping[str, int], period: float, seed: int) -> list[Interruption]:
    """Exactly that many of each kind, at independent times."""
    rng = random.Random(seed)
    kinds = [kind for kind, count in counts.items() for _ in range(count)]
    return sorted(Interruption(rng.uniform(0, period), kind) for kind in kinds)


def stretches(history: Sequence[Interruption], downtime: Mapping[str, float], period: float) -> list[Stretch]:
    """An interruption during a recovery starts a recovery of its own, and the later of the two ends it."""
    found, training_from = [], 0.0
    for time, kind in history:
        if time > training_from:
            found.append(Stretch(time - training_from, kind == PLANNED))
        training_from = max(training_from, time + downtime[kind])
    return [*found, Stretch(max(0.0, period - training_from), True)]


def kept(stretch: Stretch, saves: Saves, interval: float) -> float:
    """Seconds of training that reach a checkpoint, with `interval` from each commit to the next save."""
    commits, rest = divmod(stretch.seconds, interval + saves.seconds)
    if stretch.ends_with_a_save:
        return stretch.seconds - commits * saves.lost - min(max(0.0, rest - interval), saves.lost)
    # A checkpoint holds what was trained during the saves before it, but not during its own.
    return commits * interval + max(0.0, commits - 1) * (saves.seconds - saves.lost)


def goodput(runs: Sequence[Sequence[Stretch]], saves: Saves, interval: float, period: float) -> float:
    return sum(kept(stretch, saves, interval) for run in runs for stretch in run) / (len(runs) * period)
