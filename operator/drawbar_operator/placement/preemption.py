"""Which pods to take from other jobs so that a waiting one really fits, topology included.

Cheapest means, in order: the lowest priority that is enough, the fewest GPUs (then workers) stopped,
the fewest jobs disturbed, the youngest jobs. Spares cost nothing, whoever holds them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from drawbar_operator.placement.decisions import Demand, Slot
from drawbar_operator.placement.ledger import Cluster
from drawbar_operator.placement.request import Scope
from drawbar_operator.placement.resources import changed, times_that_fit
from drawbar_operator.placement.sizes import Holding
from drawbar_operator.placement.usage import Usage

# Up to this many candidates in a scope, every set of them is tried.
_EXHAUSTIVE_JOBS = 6


class _Candidate(NamedTuple):
    demand: Demand
    # Its groups of workers that stand in the way, as the pods of each.
    groups: list[list[Usage]]


class _Plan(NamedTuple):
    cost: tuple[int, int, int, float]
    pods: list[Usage]


def find_victims(demand: Demand, holding: Holding, others: Sequence[Demand], cluster: Cluster) -> list[Usage]:
    """The pods to give up for the job's smallest size. Empty if nothing that it may take is enough."""
    request = demand.request
    lower = [job for job in others if demand.may_preempt and job.workers and job.priority < demand.priority]
    scope_of = {
        offer.node.name: request.scope(offer.node)
        for offer in holding.among(cluster.at_best.offers(request.worker))
    }
    spares: dict[Scope, list[Usage]] = defaultdict(list)
    for job in others:
        for pod in _pods(job, job.spares, cluster):
            if pod.node in scope_of:
                spares[scope_of[pod.node]].append(pod)
    candidates: dict[Scope, list[_Candidate]] = defaultdict(list)
    for job in lower:
        groups = _groups(job, cluster)
        for scope in dict.fromkeys(scope_of.get(pod.node) for group in groups for pod in group):
            if scope:
                inside = [group for group in groups if any(scope_of.get(pod.node) == scope for pod in group)]
                candidates[scope].append(_Candidate(job, inside))

    nodes: dict[Scope, list[str]] = defaultdict(list)
    for name, scope in scope_of.items():
        nodes[scope].append(name)
    tallies = {scope: _Tally(holding, cluster, nodes[scope]) for scope in [*spares, *candidates]}
    for scope, pods in spares.items():
        tallies[scope].remove(pods)
    for ceiling in [float("-inf"), *sorted({job.priority for job in lower})]:
        plans = []
        for scope, tally in tallies.items():
            allowed = [each for each in candidates[scope] if each.demand.priority <= ceiling]
            plans += [_plan(tally, chosen, spares[scope], cluster) for chosen in _enough(tally, allowed)]
        if plans:
            return min(plans, key=lambda plan: (plan.cost, len(plan.pods))).pods
    return []


def _pods(job: Demand, slots: Iterable[Slot], cluster: Cluster) -> list[Usage]:
    return [pod for slot in slots if (pod := cluster.staying.get((job.key, slot.pod or "")))]


def _groups(job: Demand, cluster: Cluster) -> list[list[Usage]]:
    """A job shrinks by whole groups, so that what is left keeps its constraints."""
    slots = defaultdict(list)
    for index, slot in sorted(job.workers.items()):
        slots[index // job.request.group_size].append(slot)
    return [pods for group in slots.values() if (pods := _pods(job, group, cluster))]


class _Tally:
    """Whether the newcomer fits into one scope, kept up to date as pods are removed and put back."""

    def __init__(self, holding: Holding, cluster: Cluster, nodes: list[str]) -> None:
        self._request = request = holding.request
        self._domain = {name: cluster.nodes[name].path[request.group_level] for name in nodes}
        self.free = {name: cluster.soon.free[name] for name in nodes}
        self._slots = {name: times_that_fit(request.worker.resources, self.free[name]) for name in nodes}
        self._by_domain = Counter(map(holding.group_domain, holding.slots()))
        for name, slots in self._slots.items():
            self._by_domain[self._domain[name]] += slots
        self._groups = sum(slots // request.group_size for slots in self._by_domain.values())

    @property
    def fits(self) -> bool:
        return self._request.size_for(self._groups * self._request.group_size) > 0

    def remove(self, pods: Iterable[Usage], times: int = 1) -> None:
        grain = self._request.group_size
        for pod in pods:
            if (domain := self._domain.get(pod.node)) is not None:
                self.free[pod.node] = changed(self.free[pod.node], pod.resources, times)
                slots = times_that_fit(self._request.worker.resources, self.free[pod.node])
                self._groups -= self._by_domain[domain] // grain
                self._by_domain[domain] += slots - self._slots[pod.node]
                self._groups += self._by_domain[domain] // grain
                self._slots[pod.node] = slots

    def put_back(self, pods: Iterable[Usage]) -> None:
        self.remove(pods, -1)

    def reprieve(self, pods: list[Usage]) -> bool:
        """Puts the pods back, unless the newcomer would no longer fit."""
        self.put_back(pods)
        if self.fits:
            return True
        self.remove(pods)
        return False

    def fits_without(self, pods: list[Usage]) -> bool:
        self.remove(pods)
        fits = self.fits
        self.put_back(pods)
        return fits


def _flat(candidates: Iterable[_Candidate]) -> list[Usage]:
    return [pod for candidate in candidates for group in candidate.groups for pod in group]


def _enough(tally: _Tally, candidates: list[_Candidate]) -> Iterator[Sequence[_Candidate]]:
    """Sets of jobs whose pods make room, each with the jobs that are dearest to stop first."""
    if not tally.fits_without(_flat(candidates)):
        return
    candidates = sorted(candidates, key=lambda each: (-_weight(each.demand), each.demand.created))
    exhaustive = len(candidates) <= _EXHAUSTIVE_JOBS
    for size in range(len(candidates) + 1 if exhaustive else 2):
        yield from (chosen for chosen in combinations(candidates, size) if tally.fits_without(_flat(chosen)))
    if not exhaustive:
        yield candidates
        # Jobs that share a node make room only together, so they are spared together.
        yield sorted(candidates, key=lambda each: each.groups[0][0].node)
        yield sorted(candidates, key=lambda each: len(each.demand.request.sizes) > 1)


def _weight(job: Demand) -> int:
    return len(job.workers) * job.request.worker.gpus


def _plan(tally: _Tally, chosen: Sequence[_Candidate], spares: list[Usage], cluster: Cluster) -> _Plan:
    """Takes everything from the chosen jobs, and hands back all that the newcomer can do without."""
    tally.remove(_flat(chosen))
    taken = {each.demand.key: _take_least(tally, each, cluster) for each in chosen}
    victims = [each.demand for each in chosen if taken[each.demand.key]]
    workers = [pod for pods in taken.values() for pod in pods]
    stopped = [
        job for job in victims if len(taken[job.key]) >= len(_pods(job, job.workers.values(), cluster))
    ]
    orphans = [pod for job in stopped for pod in _pods(job, job.spares, cluster)]
    gone = {job.key for job in stopped}
    spared = [pod for pod in spares if pod.job not in gone and tally.reprieve([pod])]
    tally.remove(spared)
    tally.put_back(workers)
    cost = (
        sum(len(taken[job.key]) * job.request.worker.gpus for job in victims),
        len(workers),
        len(victims),
        -sum(job.created for job in victims),
    )
    kept = set(map(id, spared))
    return _Plan(
        cost, workers + orphans + [pod for pod in spares if pod.job not in gone and id(pod) not in kept]
    )


def _take_least(tally: _Tally, candidate: _Candidate, cluster: Cluster) -> list[Usage]:
    """Starts with the candidate's groups removed, and ends with exactly the returned pods removed."""
    job = candidate.demand
    if tally.reprieve(_flat([candidate])):
        return []
    # Handing back the crowded nodes first leaves the newcomer those that cost the fewest workers.
    crowd = Counter(pod.node for pod in _flat([candidate]))
    by_crowd = sorted(candidate.groups, key=lambda group: -max(crowd[pod.node] for pod in group))
    taken = {id(pod) for group in by_crowd if not tally.reprieve(group) for pod in group}

    groups = _groups(job, cluster)
    grain = job.request.group_size
    left = [group for group in groups if id(group[0]) not in taken and len(group) == grain]
    kept = {id(pod) for group in left[: job.request.size_for(len(left) * grain) // grain] for pod in group}
    pods = [pod for group in groups for pod in group if id(pod) not in kept]
    tally.remove(pod for pod in pods if id(pod) not in taken)
    return pods
