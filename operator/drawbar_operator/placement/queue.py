"""One pass over all jobs: who starts, who waits, who gives way, and who grows.

Jobs that cannot train go first, by priority and then age. Each either gets its pods or reserves
room. Only what is left then goes to growth, and what is left after that to spares.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from drawbar_operator.placement import explain
from drawbar_operator.placement.decisions import Decision, Demand, Grant, Preempted, Slot, Wait
from drawbar_operator.placement.ledger import Cluster
from drawbar_operator.placement.nodes import Node
from drawbar_operator.placement.preemption import find_victims
from drawbar_operator.placement.request import Request, Worker
from drawbar_operator.placement.reservation import reservation
from drawbar_operator.placement.sizes import Holding, lay_out
from drawbar_operator.placement.spares import new_spares
from drawbar_operator.placement.usage import Usage

# Reserving costs a look at every node. A job further back gets its turn as those ahead start.
_MOST_RESERVATIONS = 16
# So does a grant, and agents go unheard during a pass. After this many looks, new jobs wait for the next.
_MOST_LOOKS = 200_000


def schedule(
    demands: Iterable[Demand], nodes: Iterable[Node], usage: Iterable[Usage], now: float
) -> dict[str, Decision]:
    """A decision for each job that has something to change now. `usage` includes the jobs' own pods."""
    jobs = sorted(demands, key=_place_in_queue)
    if not any(_lacks_workers(job) or _may_grow(job) or _needs_other_spares(job) for job in jobs):
        return {}
    leaving = {(job.key, pod) for job in jobs for pod in job.leaving}
    current = _Pass(jobs, Cluster(nodes, usage, leaving, now))
    for job in filter(_lacks_workers, jobs):
        if job.key not in current.decisions:
            current.admit(job)
    if not current.cut_short:
        for job in filter(_may_grow, jobs):
            if job.key not in current.decisions:
                current.grow(job)
        for job in jobs:
            current.settle_spares(job)
    return {
        job.key: decision
        for job in jobs
        if (decision := current.decisions.get(job.key)) and decision != _as_it_stands(job)
    }


def _place_in_queue(job: Demand) -> tuple[int, bool, float, str]:
    """A job that has lost some workers has had its turn, and does not queue again for the replacements."""
    recovering = bool(job.workers) and not job.is_whole
    return -job.priority, not recovering, job.created, job.name


def _lacks_workers(job: Demand) -> bool:
    if job.running:
        return False
    if not job.is_whole or any(slot.pod in job.leaving for slot in job.workers.values()):
        return True
    return len(job.workers) < job.request.count and (job.may_grow or bool(job.spares))


def _may_grow(job: Demand) -> bool:
    return job.may_grow and len(job.workers) < job.request.count and job.is_whole and not job.leaving


def _needs_other_spares(job: Demand) -> bool:
    return len(job.spares) != job.request.spares and job.is_whole and not job.leaving


def _as_it_stands(job: Demand) -> Grant | None:
    return Grant(tuple(slot for _, slot in sorted(job.workers.items())), job.spares) if job.is_whole else None


def _new_nodes(slots: Iterable[Slot]) -> list[str]:
    return [slot.node for slot in slots if slot.pod is None]


class _Pass:
    def __init__(self, jobs: Sequence[Demand], cluster: Cluster) -> None:
        self._jobs = jobs
        self._cluster = cluster
        self.decisions: dict[str, Decision] = {}
        self.cut_short = False
        self._grants = 0
        # The first job that holds a reservation, and how many do.
        self._ahead: str | None = None
        self._reservations = 0
        self._causes: dict[Worker, list[str]] = {}
        # What was found for jobs that hold nothing, valid until room is next granted or reserved.
        self._refusals: dict[tuple[Request, int, bool], Wait] = {}

    def admit(self, job: Demand) -> None:
        alike = (job.request, job.priority, job.may_preempt)
        holds_nothing = not job.workers and not job.spares
        if holds_nothing and self._grants * len(self._cluster.nodes) >= _MOST_LOOKS:
            self.cut_short = True
            return
        if holds_nothing and alike in self._refusals:
            self.decisions[job.key] = self._refusals[alike]
            return
        cluster, worker = self._cluster, job.request.worker
        holding = Holding(job, cluster.nodes)
        only_spares = job.is_whole and not job.may_grow and len(holding.workers) == len(job.workers)
        offers = [] if only_spares else cluster.now.offers(worker)
        size = holding.size(offers)
        if size < job.request.count and cluster.has_leavers and not only_spares:
            size_soon = holding.size(cluster.soon.offers(worker))
            # Starting small is worth it only if the job would not grow to its full size right after.
            if size_soon == job.request.count or (size_soon and not size):
                self._wait_for_leavers(job, holding, "PodsLeaving", "waiting for pods to leave its nodes")
                return
        if size:
            self._grant(job, lay_out(holding, offers, size))
        elif not self._preempt(job, holding):
            reservations = self._reservations
            self.decisions[job.key] = refusal = self._refuse(job, holding)
            if holds_nothing and reservations == self._reservations:
                self._refusals[alike] = refusal

    def grow(self, job: Demand) -> None:
        holding = Holding(job, self._cluster.nodes)
        offers = self._cluster.now.offers(job.request.worker)
        if len(holding.workers) == len(job.workers) and (size := holding.size(offers)) > len(job.workers):
            grant = lay_out(holding, offers, size)
            if all(grant.workers[index] == slot for index, slot in job.workers.items()):
                self._grant(job, grant)

    def settle_spares(self, job: Demand) -> None:
        grant = self.decisions.get(job.key) or (_as_it_stands(job) if _needs_other_spares(job) else None)
        nodes, request = self._cluster.nodes, job.request
        if not isinstance(grant, Grant) or len(grant.spares) == request.spares:
            return
        spares = grant.spares[: request.spares]
        known = all(slot.node in nodes for slot in grant.workers + spares)
        if len(spares) < request.spares and known:
            added = new_spares(request, grant, nodes, self._cluster.now.offers(request.worker))
            self._cluster.grant(_new_nodes(added), request.worker.resources)
            spares += tuple(added)
        self.decisions[job.key] = replace(grant, spares=spares)

    def _grant(self, job: Demand, grant: Grant) -> None:
        nodes = _new_nodes(grant.workers)
        self._cluster.grant(nodes, job.request.worker.resources)
        self.decisions[job.key] = grant
        self._grants += bool(nodes)
        self._causes.clear()
        self._refusals.clear()

    def _reserve(self, job: Demand, nodes: list[str]) -> None:
        self._cluster.reserve(nodes, job.request.worker.resources)
        self._ahead = self._ahead or job.name
        self._reservations += 1
        self._refusals.clear()

    def _wait_for_leavers(self, job: Demand, holding: Holding, reason: str, message: str) -> None:
        offers = self._cluster.soon.offers(job.request.worker)
        self._reserve(job, _new_nodes(lay_out(holding, offers, holding.size(offers)).workers))
        self.decisions[job.key] = Wait(reason, f"{explain.needs(job.request)}; {message}", soon=True)

    def _preempt(self, job: Demand, holding: Holding) -> bool:
        # A job that is giving up pods already is left alone until it has done so.
        others = [
            other
            for other in self._jobs
            if (other.spares or (other.workers and job.may_preempt and other.priority < job.priority))
            and other is not job
            and other.key not in self.decisions
            and not other.leaving
        ]
        if not others or not (pods := find_victims(job, holding, others, self._cluster)):
            return False
        by_job = defaultdict(set)
        for pod in pods:
            by_job[pod.job].add(pod.name)
        victims = [other for other in others if other.key in by_job]
        for victim in victims:
            self.decisions[victim.key] = Preempted(job.name, frozenset(by_job[victim.key]))
        self._cluster.evict(pods)
        self._causes.clear()
        more = f" and {explain.plural(len(victims) - 1, 'other job')}" if len(victims) > 1 else ""
        self._wait_for_leavers(
            job, holding, "Preempting", f"waiting for {victims[0].name}{more} to make room"
        )
        return True

    def _refuse(self, job: Demand, holding: Holding) -> Wait:
        cluster, request = self._cluster, job.request
        room = holding.room(cluster.unreserved.offers(request.worker))
        if request.size_for(room):
            wait = Wait("QueuedBehind", f"{explain.needs(request)}; the free room is kept for {self._ahead}")
        else:
            if request.worker not in self._causes:
                self._causes[request.worker] = explain.causes(request.worker, cluster)
            parts = [explain.shortage(request, cluster, room), *self._causes[request.worker]]
            from_nothing = Holding(Demand(job.key, job.name, request), cluster.nodes)
            if not from_nothing.size(cluster.at_best.offers(request.worker)):
                return Wait("Unplaceable", "; ".join(parts))
            wait = Wait("NoRoom", "; ".join(parts))
        if self._reservations < _MOST_RESERVATIONS:
            self._reserve(job, reservation(request, cluster))
        return wait
