"""The nodes that have room, as a tree of domains that each cost something to use.

A cost is one integer with a field for each thing to keep low, the most important highest, so that
adding and comparing costs follows the order of preference:

    zones, blocks, racks, NVLink domains, nodes       how many are used
    no peer-to-peer, through the CPU, through a switch   how many such nodes are used
    node, NVLink domain, rack, block, zone             the room in those used: low is a tight fit
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from drawbar_operator.placement.nodes import LEVELS, P2P_PATHS, Node
from drawbar_operator.placement.request import Request

_BITS = 32
_DEPTH = len(LEVELS)
_ROOM_SHIFT = [_BITS * level for level in range(_DEPTH)]
_P2P_COST = [0] + [1 << _BITS * (_DEPTH + rank) for rank in range(len(P2P_PATHS) - 1)]
COUNT_SHIFT = [_BITS * (2 * _DEPTH + len(P2P_PATHS) - 2 - level) for level in range(_DEPTH)]


class Offer(NamedTuple):
    node: Node
    # How many workers fit.
    slots: int
    # What the tightest fit keeps low: free GPUs, or slots for a job without GPUs.
    room: int


# At this cost, this many workers fit.
Point = tuple[int, int]


@dataclass(slots=True, eq=False)
class Domain:
    """One domain, with the narrower ones that hold exactly the same nodes."""

    cost: int
    capacity: int
    room: int
    # The job is here already, so the domain itself costs nothing.
    held: bool
    # It takes workers only in multiples of this.
    grain: int
    # Equal for domains that are alike all the way down.
    shape: int
    # The level of the children. A node has none.
    split: int
    children: Sequence["Domain"]
    node: Node | None

    # The solver's notes. If a best placement uses this domain, it puts from `low` to `high` workers here.
    low: int = 1
    high: int = 0
    frontier: Sequence[Point] = ()
    runs: Sequence["Run"] = ()
    steps: Sequence["Step"] = ()


class Run(NamedTuple):
    """Children that are decided together, and what the round before found out about them."""

    members: list[Domain]
    # The least load by cost that this run and those before it have in a best answer.
    needs: dict[int, int] | None
    # Those costs have only the fields from here up.
    shift: int


class Step(NamedTuple):
    """One choice in a domain's knapsack: among one child's points, or how many of several alike."""

    members: list[Domain]
    options: Sequence[Point]
    # The most workers by cost, from the steps before this one.
    before: dict[int, int]


_NO_CHILDREN: Sequence[Domain] = ()


def build_tree(request: Request, offers: Sequence[Offer], grain: int, held: Collection[str] = ()) -> Domain:
    """`held` has the entries of `Node.path` for the nodes that the job is on already."""
    shapes: dict[tuple[int, ...], int] = {}
    p2p_costs = _P2P_COST if request.worker.gpus else [0] * len(_P2P_COST)
    # By first and last level: the cost of one domain at each, and of a unit of room in each.
    prices = {
        (top, end): (sum(1 << s for s in COUNT_SHIFT[top:end]), sum(1 << s for s in _ROOM_SHIFT[top:end]))
        for top in range(_DEPTH + 1)
        for end in range(_DEPTH + 1)
    }

    def build(offers: Sequence[Offer], top: int) -> Domain:
        node, capacity, room = offers[0]
        split, children = _DEPTH, _NO_CHILDREN
        if len(offers) > 1:
            split, parts = _first_split(offers, top)
            children = [build(part, split) for part in parts]
            room = sum(child.room for child in children)
            children = [child for child in children if child.capacity]
            capacity = sum(child.capacity for child in children)
        paid = top
        while paid < split and node.path[paid] in held:
            paid += 1
        per_domain, per_room = prices[paid, split]
        cost = per_domain + room * per_room
        is_node = split == _DEPTH
        if is_node and paid < split:
            cost += p2p_costs[node.p2p_rank]
        step = grain if top <= request.group_level else 1
        capacity -= capacity % step
        alike = (cost, capacity, split, *sorted([child.shape for child in children]))
        shape = shapes.setdefault(alike, len(shapes))
        return Domain(
            cost, capacity, room, paid > top, step, shape, split, children, node if is_node else None
        )

    return build(offers, 0)


def _first_split(offers: Sequence[Offer], level: int) -> tuple[int, Collection[list[Offer]]]:
    while True:
        parts = defaultdict(list)
        for offer in offers:
            parts[offer.node.path[level]].append(offer)
        if len(parts) > 1:
            return level, parts.values()
        level += 1
