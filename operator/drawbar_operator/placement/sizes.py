"""How many workers a job can have, and which pod or node each index gets, given what it holds."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from drawbar_operator.placement.choose import capacity_by_scope, choose
from drawbar_operator.placement.decisions import Demand, Grant, Slot
from drawbar_operator.placement.nodes import Node
from drawbar_operator.placement.request import Scope
from drawbar_operator.placement.tree import Offer

# One group's slots by index, with None where a worker is missing.
_Group = list[Slot | None]


class Holding:
    """The pods that a job can build on: those on known nodes, in the scope that has most of them."""

    def __init__(self, demand: Demand, nodes: Mapping[str, Node]) -> None:
        self.request = request = demand.request
        self.nodes = nodes
        workers = {
            index: slot
            for index, slot in sorted(demand.workers.items())
            if slot.node in nodes and slot.pod not in demand.leaving
        }
        spares = [
            slot
            for slot in demand.spares
            if slot.node in nodes
            and slot.pod not in demand.leaving
            and request.worker.objection(nodes[slot.node]) is None
        ]
        scopes = Counter(request.scope(nodes[slot.node]) for slot in workers.values() or spares)
        self.scope: Scope | None = scopes.most_common(1)[0][0] if scopes else None
        self.workers = {index: slot for index, slot in workers.items() if self.admits(nodes[slot.node])}
        self.spares = [slot for slot in spares if self.admits(nodes[slot.node])]

    def admits(self, node: Node) -> bool:
        return self.scope is None or self.request.scope(node) == self.scope

    def among(self, offers: Sequence[Offer]) -> Sequence[Offer]:
        return offers if self.scope is None else [offer for offer in offers if self.admits(offer.node)]

    def slots(self) -> list[Slot]:
        return [*self.workers.values(), *self.spares]

    def group_domain(self, slot: Slot) -> str:
        return self.nodes[slot.node].path[self.request.group_level]

    def room(self, offers: Sequence[Offer]) -> int:
        """The most workers that the job could have, if it had no limit of its own."""
        held = [Offer(self.nodes[slot.node], 1, 0) for slot in self.slots()]
        capacities = capacity_by_scope(self.request, [*held, *self.among(offers)], self.request.group_size)
        return max(capacities.values(), default=0)

    def size(self, offers: Sequence[Offer]) -> int:
        return self.request.size_for(self.room(offers))


def lay_out(holding: Holding, offers: Sequence[Offer], size: int) -> Grant:
    """Takes survivors first, then spares, then new pods. `size` is at most `holding.size(offers)`."""
    request = holding.request
    grain = request.group_size
    free = _FreeRoom(holding, offers)
    pool: dict[str, list[Slot]] = defaultdict(list)
    for slot in holding.spares:
        pool[holding.group_domain(slot)].append(slot)

    groups: dict[int, list[Slot]] = {}
    broken = []
    for position, group in _held_groups(holding, pool).items():
        if None in group:
            broken.append((position, group))
        elif len(groups) * grain < size:
            groups[position] = [slot for slot in group if slot]

    # Mend the groups that lack least. If a domain has no other room, its worst group is taken apart.
    broken.sort(key=lambda entry: entry[1].count(None))
    while broken and len(groups) * grain < size:
        position, group = broken.pop(0)
        domain = _domain_of(holding, group)
        donors = [entry for entry in broken if _domain_of(holding, entry[1]) == domain]
        while donors and len(pool[domain]) + free.slots_in(domain) < group.count(None):
            broken.remove(donor := donors.pop())
            pool[domain] += filter(None, donor[1])
        if mended := free.complete(group, domain, pool[domain]):
            groups[position] = mended

    added: list[list[Slot]] = []
    missing = size // grain - len(groups)
    for domain, idle in pool.items():
        while (
            idle and len(added) < missing and (group_of_spares := free.complete([None] * grain, domain, idle))
        ):
            added.append(group_of_spares)
    fresh = free.take(free.offers(), (missing - len(added)) * grain, grain)
    added += [fresh[start : start + grain] for start in range(0, len(fresh), grain)]

    if any(position * grain >= size for position in groups):
        # Closing up keeps neighbours together, which moving the last workers into the holes would not.
        groups = dict(enumerate(groups[position] for position in sorted(groups)))
    new = iter(added)
    workers = tuple(slot for position in range(size // grain) for slot in groups.get(position) or next(new))
    working = set(workers)
    return Grant(workers, tuple(slot for slot in holding.spares if slot not in working)[: request.spares])


def _held_groups(holding: Holding, strays: dict[str, list[Slot]]) -> dict[int, _Group]:
    """A worker that is apart from its group, after a change of labels, goes to `strays`."""
    grain = holding.request.group_size
    groups: dict[int, _Group] = {}
    for index, slot in holding.workers.items():
        group = groups.setdefault(index // grain, [None] * grain)
        if any(group) and _domain_of(holding, group) != holding.group_domain(slot):
            strays[holding.group_domain(slot)].append(slot)
        else:
            group[index % grain] = slot
    return groups


def _domain_of(holding: Holding, group: _Group) -> str:
    return holding.group_domain(next(filter(None, group)))


class _FreeRoom:
    """The offers, less what one layout has taken from them so far."""

    def __init__(self, holding: Holding, offers: Sequence[Offer]) -> None:
        self._request = holding.request
        self._offers = {offer.node.name: offer for offer in holding.among(offers)}
        self._beside = {slot.node: holding.nodes[slot.node] for slot in holding.workers.values()}
        self._by_domain: dict[str, list[str]] = defaultdict(list)
        for name, offer in self._offers.items() if holding.scope else ():
            self._by_domain[offer.node.path[self._request.group_level]].append(name)

    def offers(self, names: Iterable[str] | None = None) -> list[Offer]:
        offers = self._offers.values() if names is None else map(self._offers.__getitem__, names)
        return [offer for offer in offers if offer.slots]

    def slots_in(self, domain: str) -> int:
        return sum(offer.slots for offer in self.offers(self._by_domain[domain]))

    def complete(self, group: _Group, domain: str, idle: list[Slot]) -> list[Slot] | None:
        """Fills the group's holes from `idle`, which is used up, and then with new pods in the domain."""
        holes = group.count(None)
        if len(idle) + self.slots_in(domain) < holes:
            return None
        fillers = idle[:holes]
        del idle[:holes]
        fillers += self.take(self.offers(self._by_domain[domain]), holes - len(fillers), 1)
        return [slot or fillers.pop(0) for slot in group]

    def take(self, offers: Sequence[Offer], workers: int, grain: int) -> list[Slot]:
        if not workers:
            return []
        nodes = choose(self._request, offers, workers, grain, self._beside.values())
        assert nodes is not None, "the size was checked against the same offers"
        for node in nodes:
            _, slots, room = self._offers[node.name]
            self._offers[node.name] = Offer(node, slots - 1, room - (self._request.worker.gpus or 1))
            self._beside[node.name] = node
        return [Slot(node.name) for node in nodes]
