"""The operator's loops without their I/O. A restart is a new one of these, with nothing remembered."""

from drawbar_api.status import PlacementStatus
from drawbar_operator.channel.server import news_in
from drawbar_operator.lifecycle import Offer, Timings, World, decide, is_urgent, new_pods
from drawbar_operator.placement import Demand, Grant, Usage, read_request, schedule
from tests.lifecycle.simulation import changed

TIMINGS = Timings(silence=15, grow_after=4)
GPUS = {"nvidia.com/gpu": 2}
POD = {"spec": {"containers": [{"name": "trainer", "resources": {"limits": GPUS}}]}}


class Operator:
    def __init__(self, cluster, promises):
        self.cluster, self.promises, self.random = cluster, promises, cluster.random
        self.since = cluster.now
        self.statuses, self.needs, self.offers, self.heard, self.directives = {}, {}, {}, {}, {}
        self.requests, self.news, self.last_seen = {}, {}, None
        # It never sees the pods that went before it started.
        workers = [worker for job in cluster.jobs for worker in job.workers.values()]
        self.forgotten = {worker.pod.id for worker in workers if worker.pod.gone}
        for worker in workers:
            worker.inbox.clear()
            worker.outbox.clear()
        self.failure_rate = 0.0

    def tick(self):
        for job in self.cluster.jobs:
            if job.stored.spec.launch == "PerRank":
                self._exchange_messages(job)
        # A loop that is not woken looks late, and then finds several changes at once.
        awake = [job for job in self.cluster.jobs if self._has_news(job) or self.random.random() < 0.25]
        for _ in range(3):
            busy = [job for job in awake if self._pass(job)]
            offered = self._place()
            if not (awake := [job for job in self.cluster.jobs if job in busy or job in offered]):
                break

    def _has_news(self, job):
        """What wakes the real loop: the job, its pods, and all in a report but its progress."""
        seen = [job.stored.metadata]
        for worker in job.workers.values():
            report, _ = self.heard.get(worker.pod.id, (None, 0))
            seen += worker.watched(self.cluster.now), news_in(report)
        before, self.news[job.name] = self.news.get(job.name), seen
        return seen != before

    def _exchange_messages(self, job):
        """In order, as on one connection, but late and more than once."""
        now, random = self.cluster.now, self.random
        for worker in job.workers.values():
            id = worker.pod.id
            if worker.alive and id in self.directives:
                worker.inbox.append(self.directives[id])
            while worker.alive and worker.inbox and (len(worker.inbox) > 2 or random.random() < 0.8):
                worker.obey(worker.inbox.popleft(), now)
            if worker.alive:
                worker.outbox.append(worker.report)
            while worker.outbox and (len(worker.outbox) > 1 or not worker.alive or random.random() < 0.8):
                self.heard[id] = worker.outbox.popleft(), now

    def _view(self, worker):
        node = self.cluster.nodes[worker.pod.node]
        report, heard_at = self.heard.get(worker.pod.id, (None, 0))
        # A node that loses power closes no connection.
        connected = report is not None and not worker.pod.finished
        link = {"report": report, "heard_at": heard_at, "connected": connected}
        return changed(worker.watched(self.cluster.now), node_ready=node.ready, node_fault=node.fault, **link)

    def _pass(self, job):
        status = self.statuses.get(job.name, job.stored.status)
        known = [worker for worker in job.workers.values() if worker.pod.id not in self.forgotten]
        if status.finished and all(worker.pod.finished or worker.pod.gone for worker in known):
            return False
        pods = [self._view(worker) for worker in known]
        offer = self.offers.get(job.name)
        granted = offer and isinstance(offer.outcome, Grant)
        if granted:
            del self.offers[job.name]
            self.last_seen = None
        current = job.stored.model_copy(update={"status": status})
        decision = decide(World(current, pods, self.cluster.now, self.since, offer, timings=TIMINGS))
        if is_urgent(job.stored.status, decision.status):
            if self.random.random() < self.failure_rate:
                return False
            job.stored = job.stored.model_copy(update={"status": decision.status})
        self.promises.check_decision(job, pods, decision)
        self.statuses[job.name] = decision.status
        self.directives |= decision.directives
        had_need, self.needs[job.name] = self.needs.get(job.name), decision.need
        members = decision.status.control.active.members if decision.status.control.active else ()
        self.forgotten |= {pod.id for pod in pods if pod.gone and pod.id not in members}
        gang = (status.attempt + 1, len(offer.outcome.workers)) if granted else ()
        for action in decision.actions:
            if self.random.random() >= self.failure_rate:
                self.cluster.apply(job, action, gang)
        if decision.actions:
            self.promises.check_room()
        return bool(decision.actions or (had_need and not decision.need))

    def _request(self, job, need):
        key = job.name, need.generation, need.avoid
        if key not in self.requests:
            self.requests[key] = read_request(job.stored.spec, POD, avoid=need.avoid)
        return self.requests[key]

    def _room_or_needs_changed(self):
        """Placement is a pure function, so the same question would get the same offers."""
        cluster = self.cluster
        pods = [(w.pod, w.gone_by and cluster.now) for job in cluster.jobs for w in job.present()]
        seen = pods, dict(cluster.nodes), set(cluster.foreign), dict(self.needs)
        seen, self.last_seen = self.last_seen, seen
        return seen != self.last_seen

    def _place(self):
        """Returns the jobs that have a new offer."""
        cluster = self.cluster
        asking = [(job, need) for job in cluster.jobs if (need := self.needs.get(job.name))]
        if not asking or not self._room_or_needs_changed():
            return []
        room = dict(self._request(*asking[0]).worker.resources)
        usage = [Usage("default", f"foreign-{node}", node, room) for node in sorted(cluster.foreign)]
        for job in cluster.jobs:
            present = [worker for worker in job.present() if not worker.pod.finished]
            usage += [Usage("default", w.pod.name, w.pod.node, room, job.name, w.gone_by) for w in present]
            if (offer := self.offers.get(job.name)) and isinstance(offer.outcome, Grant):
                asking = [entry for entry in asking if entry[0] is not job]
                granted = new_pods(job.stored, offer.outcome, offer.serial)
                usage += [Usage("default", pod.name, pod.node, room, job.name) for pod in granted]
        demands = [
            Demand(job.name, job.name, self._request(job, need), job.priority, 0, True, *_holdings(need))
            for job, need in asking
        ]
        outcomes, news = schedule(demands, cluster.nodes.values(), usage, cluster.now), []
        for job, need in asking:
            outcome, known = outcomes.get(job.name), self.offers.get(job.name)
            if known is None or (known.need, known.outcome) != (need, outcome):
                size = len(outcome.workers if isinstance(outcome, Grant) else need.workers)
                serial = f"{self.random.getrandbits(32):x}"
                self.offers[job.name] = Offer(need, outcome, PlacementStatus(workers=size), serial)
                news.append(job)
        return news


def _holdings(need):
    return need.workers, need.spares, need.running, need.may_grow, need.leaving
