"""The cheapest way to put a number of workers into a tree of domains, found exactly.

This is a knapsack at every domain. Its result is the domain's frontier: each cost at which it
holds more workers than at any lower one. Solved in one go, that takes nodes times workers steps.
Two things keep it near one step a node:

- It is solved level by level, first for zones alone, then for zones and blocks, and so on. After
  each round, only the domains and loads that occur in some best answer are kept.
- A best answer uses as few of a domain's children as it can. So a partial choice is dropped as
  soon as the largest children that remain cannot make up for what it has left unused.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from drawbar_operator.placement.knapsack import knapsack
from drawbar_operator.placement.nodes import LEVELS, Node
from drawbar_operator.placement.tree import COUNT_SHIFT, Domain, Point, Run


def solve(root: Domain, workers: int) -> tuple[int, list[Node]]:
    """The least cost and each worker's node, neighbours together. The tree must have room, and is used up."""
    root.low = root.high = workers
    for level in sorted(set(_splits(root)))[:-1]:
        _find_frontier(root, level, COUNT_SHIFT[level])
        _narrow(root, {root.frontier[0][0]: workers}, COUNT_SHIFT[level])
    _find_frontier(root, len(LEVELS) - 1, 0)
    return root.frontier[0][0], sorted(_assign(root, workers), key=lambda node: node.path)


def _splits(domain: Domain) -> Iterator[int]:
    yield domain.split
    for child in domain.children:
        if child.children:
            yield from _splits(child)


def _find_frontier(domain: Domain, level: int, shift: int) -> None:
    """Looks no deeper than `level`, and counts only the fields of a cost from `shift` up."""
    own = domain.cost >> shift
    if domain.split > level:
        domain.frontier = ((own, domain.high),)
        return
    if not domain.steps:
        _open(domain)
    for child in domain.children:
        _find_frontier(child, level, shift)
    frontier, most = [], domain.low - 1
    for cost, workers in knapsack(domain, shift):
        if (whole := workers - workers % domain.grain) > most:
            frontier.append((own + cost, whole))
            most = whole
    domain.frontier = frontier


def _open(domain: Domain) -> None:
    """Of children that are alike, keeps only as many as could be used at once."""
    for child in domain.children:
        child.high = child.capacity = min(child.capacity, domain.high)
    totals = list(accumulate(sorted((child.high for child in domain.children), reverse=True)))
    most_used = bisect_left(totals, domain.high) + 1
    seen: Counter[int] = Counter()
    kept = []
    for child in domain.children:
        seen[child.shape] += 1
        if child.held or seen[child.shape] <= most_used:
            kept.append(child)
    domain.children = kept
    domain.runs = [Run(kept, None, 0)]


def _narrow(domain: Domain, needs: dict[int, int], shift: int) -> None:
    """`needs` has each cost that the domain has in some best answer, and the least load it has then."""
    needs = {cost: -(-max(load, 1) // domain.grain) * domain.grain for cost, load in needs.items()}
    domain.low = min(needs.values())
    domain.high = max(workers for cost, workers in domain.frontier if cost in needs)
    if not domain.steps:
        return
    needs = {cost - (domain.cost >> shift): load for cost, load in needs.items()}
    runs = []
    for members, options, before in reversed(domain.steps):
        earlier = {cost: load for cost, load in needs.items() if before.get(cost, load - 1) >= load}
        used: dict[Point, int] = {}
        for cost, load in needs.items():
            for option in options:
                rest = cost - option[0]
                if rest in before and before[rest] + option[1] >= load:
                    earlier[rest] = min(load - option[1], earlier.get(rest, load))
                    used[option] = min(load - before[rest], used.get(option, load))
        if shares := _shares(members, used):
            runs.append(Run([member for member, _ in shares], needs, shift))
        for member, member_needs in shares:
            _narrow(member, member_needs, shift)
        needs = earlier
    domain.runs = runs[::-1]
    domain.children = [child for run in domain.runs for child in run.members]


def _shares(members: list[Domain], used: dict[Point, int]) -> list[tuple[Domain, dict[int, int]]]:
    """Turns the least load of each useful option into the needs of the children behind it."""
    if not used:
        return []
    if len(members) == 1:
        return [(members[0], {cost: load for (cost, _), load in used.items()})]
    size = members[0].frontier[0][1]
    least = min(load - workers + size for (_, workers), load in used.items())
    dearest = members[max(workers for _, workers in used) // size - 1].frontier[0][0]
    return [(child, {child.frontier[0][0]: least}) for child in members if child.frontier[0][0] <= dearest]


def _assign(domain: Domain, load: int) -> Iterator[Node]:
    if domain.node:
        yield from [domain.node] * load
        return
    cost = next(cost for cost, workers in domain.frontier if workers >= load) - domain.cost
    for members, options, before in reversed(domain.steps):
        option_cost, workers = next(
            (option_cost, workers)
            for option_cost, workers in [(0, 0), *options]
            if cost - option_cost in before and before[cost - option_cost] + workers >= load
        )
        cost -= option_cost
        share = min(workers, load - before[cost])
        load -= max(share, 0)
        for member in members:
            if share > 0:
                yield from _assign(member, min(share, member.frontier[-1][1]))
                share -= member.frontier[-1][1]
