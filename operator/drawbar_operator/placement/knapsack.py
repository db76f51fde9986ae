"""One domain's knapsack: its children's frontiers in, its own out. `solver` explains the whole."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate, groupby

from drawbar_operator.placement.tree import COUNT_SHIFT, Domain, Point, Step

# From the leading fields of a partial choice's cost, the workers that it must hold to be of use.
_Floor = Callable[[int], float]


def knapsack(domain: Domain, shift: int) -> list[Point]:
    runs = [run._replace(members=sorted(run.members, key=_order)) for run in domain.runs]
    least_workers = _bound(domain, [child for run in runs for child in run.members])
    states, steps, done = [(0, 0)], [], 0
    for run in runs:
        end = done + len(run.members)
        for members, options in _choices(run.members):
            steps.append(Step(members, options, dict(states)))
            done += len(members)
            if done == end and run.needs is not None:
                floor, floor_shift = _look_up(run.needs), run.shift
            else:
                floor, floor_shift = cache(partial(least_workers, done)), COUNT_SHIFT[domain.split]
            states = _add(states, [(0, 0), *options], floor, floor_shift - shift, domain.high)
    domain.steps = steps
    return states


def _look_up(needs: dict[int, int]) -> _Floor:
    return lambda cost: needs.get(cost, math.inf)


def _add(states: list[Point], options: list[Point], floor: _Floor, shift: int, high: int) -> list[Point]:
    """The frontier of the sums of a state and an option, without those below their floor."""
    cheapest: dict[int, int] = {}
    option_bands = _bands(options, shift)
    for lead, band in _bands(states, shift):
        for option_lead, option_band in option_bands:
            least = floor(lead + option_lead)
            for cost, workers in band:
                if workers + option_band[0][1] < least:
                    break
                for more_cost, more_workers in option_band:
                    if (total := workers + more_workers) < least:
                        break
                    if total > high:
                        total = high
                    if total not in cheapest or cost + more_cost < cheapest[total]:
                        cheapest[total] = cost + more_cost
    frontier: list[Point] = []
    for workers in sorted(cheapest, reverse=True):
        if not frontier or cheapest[workers] < frontier[-1][0]:
            frontier.append((cheapest[workers], workers))
    return frontier[::-1]


def _bands(points: list[Point], shift: int) -> list[tuple[int, list[Point]]]:
    """The points by the leading fields of their cost, fullest first."""
    return [(lead, list(band)) for lead, band in groupby(reversed(points), lambda point: point[0] >> shift)]


def _kind(child: Domain) -> tuple[bool, int, bool]:
    return not child.held, -child.frontier[-1][1], child.held or len(child.frontier) > 1


def _order(child: Domain) -> tuple[tuple[bool, int, bool], int]:
    """Children that cost nothing first, then the largest, then the cheapest."""
    return _kind(child), child.frontier[0][0]


def _choices(children: list[Domain]) -> Iterator[tuple[list[Domain], Sequence[Point]]]:
    """Among children of one size with one point each, the only question is how many."""
    for (_, negative_size, separate), alike in groupby(children, _kind):
        members = list(alike)
        if separate:
            yield from (([child], child.frontier) for child in members)
        else:
            costs = accumulate(child.frontier[0][0] for child in members)
            yield members, [(cost, -negative_size * taken) for taken, cost in enumerate(costs, 1)]


def _bound(domain: Domain, children: list[Domain]) -> Callable[[int, int], float]:
    """The workers that a choice of `count` among the first `done` children must hold to be of use."""
    totals = [0, *accumulate(child.capacity for child in children)]
    held = sum(child.held for child in children)
    fewest, most = (bisect_left(totals, load, held) - held for load in (domain.low, domain.high))
    most = min(most, len(children) - held)

    def least_workers(done: int, count: int) -> float:
        least = math.inf
        # Ending with still more children than these two never asks for less.
        first = max(count, fewest)
        for final in range(first, min(first + 1, most) + 1):
            load = max(domain.low, totals[held + final - 1] + 1 if final else 0)
            to_come = totals[min(max(done, held) + final - count, len(children))] - totals[done]
            least = min(least, load - to_come)
        return least

    return least_workers
