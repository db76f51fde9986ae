"""Where spares go, so that they can stand in for a worker without breaking a hard constraint."""

from collections import Counter
from collections.abc import Mapping, Sequence

from drawbar_operator.placement.choose import choose
from drawbar_operator.placement.decisions import Grant, Slot
from drawbar_operator.placement.nodes import Node
from drawbar_operator.placement.request import Request
from drawbar_operator.placement.tree import Offer


def new_spares(
    request: Request, grant: Grant, nodes: Mapping[str, Node], offers: Sequence[Offer]
) -> list[Slot]:
    """As many of the missing spares as there is room for."""
    missing = request.spares - len(grant.spares)
    working = {slot.node: nodes[slot.node] for slot in grant.workers}
    scope = request.scope(nodes[grant.workers[0].node])
    offers = [offer for offer in offers if request.scope(offer.node) == scope]
    if request.group_size == 1:
        return _place(request, offers, missing, working)

    # A spare can stand in only for the groups of its own domain, so each domain gets one in turn.
    level = request.group_level
    served: dict[str, list[Offer]] = {node.path[level]: [] for node in working.values()}
    for offer in offers:
        if offer.node.path[level] in served:
            served[offer.node.path[level]].append(offer)
    room = {domain: sum(offer.slots for offer in there) for domain, there in served.items()}
    present = Counter(nodes[slot.node].path[level] for slot in grant.spares)
    added: Counter[str] = Counter()
    for _ in range(min(missing, sum(room.values()))):
        roomy = (domain for domain in served if added[domain] < room[domain])
        added[min(roomy, key=lambda domain: present[domain] + added[domain])] += 1
    return [
        slot for domain, count in added.items() for slot in _place(request, served[domain], count, working)
    ]


def _place(request: Request, offers: Sequence[Offer], count: int, working: Mapping[str, Node]) -> list[Slot]:
    """A spare on a worker's node would be lost with it, so other nodes come first."""
    chosen: list[Node] = []
    for shares_a_node in (False, True):
        part = [offer for offer in offers if (offer.node.name in working) == shares_a_node]
        if wanted := min(count - len(chosen), sum(offer.slots for offer in part)):
            chosen += choose(request, part, wanted, beside=working.values()) or ()
    return [Slot(node.name) for node in chosen]
