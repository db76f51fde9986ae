"""Chooses nodes for new workers: the preferences first, then the solver's order."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from drawbar_operator.placement.nodes import Node
from drawbar_operator.placement.request import Request, Scope
from drawbar_operator.placement.solver import solve
from drawbar_operator.placement.tree import Offer, build_tree


def choose(
    request: Request, offers: Sequence[Offer], workers: int, grain: int = 1, beside: Iterable[Node] = ()
) -> list[Node] | None:
    """A node for each worker, in groups of `grain`, as close as can be to the nodes `beside`."""
    beside = list(beside)
    held = {domain for node in beside for domain in node.path}
    for preferred in _preferences(request, offers, beside):
        capacities = capacity_by_scope(request, preferred, grain)
        roomy = {scope for scope, capacity in capacities.items() if capacity >= workers}
        # If one domain is enough the solver uses only one, so only GPU models need a tree each.
        by_product: dict[str | None, list[Offer]] = defaultdict(list)
        for offer in preferred:
            if (scope := request.scope(offer.node)) in roomy:
                by_product[scope[0]].append(offer)
        answers = [solve(build_tree(request, part, grain, held), workers) for part in by_product.values()]
        if answers:
            return min(answers, key=lambda answer: answer[0])[1]
    return None


def _preferences(request: Request, offers: Sequence[Offer], beside: list[Node]) -> Iterator[Sequence[Offer]]:
    """The offers that keep all workers on NVLink and GDS, then on NVLink, then on GDS, then all of them."""
    gpus = request.worker.gpus
    nvlink = request.prefers_nvlink and all(node.nvlink_size >= gpus for node in beside)
    gds = request.prefers_gds and all(node.gds for node in beside)
    for linked in (gpus, 0) if nvlink else (0,):
        kept = [offer for offer in offers if offer.node.nvlink_size >= linked]
        if gds:
            yield [offer for offer in kept if offer.node.gds]
        yield kept


def capacity_by_scope(request: Request, offers: Iterable[Offer], grain: int) -> dict[Scope, int]:
    """How many workers fit into each scope, in whole groups of `grain`."""
    slots: dict[tuple[Scope, str], int] = defaultdict(int)
    for node, count, _ in offers:
        slots[request.scope(node), node.path[request.group_level] if grain > 1 else ""] += count
    capacities: dict[Scope, int] = defaultdict(int)
    for (scope, _), count in slots.items():
        capacities[scope] += count - count % grain
    return capacities
