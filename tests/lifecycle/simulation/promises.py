"""What must hold after every pass, whatever has gone wrong."""

from collections import Counter

from drawbar_operator.lifecycle import Delete


class Promises:
    def __init__(self, cluster):
        self.cluster = cluster
        self.lineups = {}
        self.events = set()

    def check_decision(self, job, pods, decision):
        status, stored = decision.status, job.stored.status
        self.events.update(event.reason for event in decision.events)
        if status.phase not in ("Running", "Succeeded"):
            assert status.message, "a job that is not training says why"
        by_id = {pod.id: pod for pod in pods}
        told = {id: directive.attempt for id, directive in decision.directives.items() if directive.attempt}
        if told:
            assert {attempt.number for attempt in told.values()} == {stored.attempt}, (
                "stored before it is acted on"
            )
            if (job.name, stored.attempt) not in self.lineups:
                self._check_gang(job.stored.spec, [by_id[id] for id in told])
            assert self.lineups.setdefault((job.name, stored.attempt), told) == told, "one lineup per attempt"
        reason = status.condition("Running").reason
        if status.phase == "Suspended" or (status.phase == "Queued" and reason in ("NoRoom", "Unplaceable")):
            deleted = {action.name for action in decision.actions if isinstance(action, Delete)}
            granted = status.placement is not None
            assert granted or all(pod.leaving or pod.name in deleted for pod in pods), "it holds no GPU"
        if status.checkpoint and status.control.active and status.control.active.resumed:
            assert status.checkpoint.step <= job.training.saved, "status names only what was committed"

    def _check_gang(self, spec, pods):
        if spec.launch == "PerRank":
            assert all(pod.bound for pod in pods), "ranks start only when the whole gang is bound"
        assert (spec.workers.min or spec.workers.count) <= len(pods) <= spec.workers.count
        nodes = [self.cluster.nodes[pod.node] for pod in pods]
        if spec.placement.nvlink == "Required":
            assert all(node.nvlink_size == 2 for node in nodes)
        if spec.placement.within:
            assert len({node.domains["rack"] for node in nodes}) == 1

    def check_room(self):
        pods = [worker.pod for job in self.cluster.jobs for worker in job.present()]
        promised = Counter(pod.node for pod in pods if not pod.finished)
        assert max(promised.values(), default=0) <= 1, "no GPU is given twice"
