"""The room that a waiting job keeps later jobs out of, so that small jobs never starve a large one.

Of all the places where the job would fit once other jobs end, it reserves the one that is nearest to
being free. Nobody behind it may enter there, so from pass to pass that distance only shrinks, and no
reservation has to be stored. Everything else stays open to the jobs behind.
"""

from collections import defaultdict

from drawbar_operator.placement.ledger import Cluster
from drawbar_operator.placement.request import Request, Scope
from drawbar_operator.placement.resources import Resources, spare_amount


def reservation(request: Request, cluster: Cluster) -> list[str]:
    """A node for each worker of the job's smallest size. Empty if the job can never fit."""
    needs, grain = request.worker.resources, request.group_size
    size = request.sizes[0]
    slots: dict[tuple[Scope, str], list[tuple[float, str]]] = defaultdict(list)
    for node, count, _ in cluster.at_best.offers(request.worker):
        free = cluster.soon.free[node.name]
        slots[request.scope(node), node.path[request.group_level]] += (
            (_shortfall(needs, free, earlier), node.name) for earlier in range(min(count, size))
        )

    groups: dict[Scope, list[tuple[float, list[str]]]] = defaultdict(list)
    for (scope, _), there in slots.items():
        there.sort()
        for end in range(grain, len(there) + 1, grain):
            shortfalls, nodes = zip(*there[end - grain : end], strict=True)
            groups[scope].append((sum(shortfalls), list(nodes)))

    places = [sorted(there)[: size // grain] for there in groups.values() if len(there) * grain >= size]
    nearest = min(places, key=lambda place: sum(shortfall for shortfall, _ in place), default=[])
    return [node for _, nodes in nearest for node in nodes]


def _shortfall(needs: Resources, free: Resources, earlier: int) -> float:
    """How much of a worker's needs is not free once `earlier` workers have had theirs, in workers."""
    return max(0.0, *(earlier + 1 - spare_amount(free, name) / amount for name, amount in needs.items()))
