"""Kubernetes, as far as the lifecycle can tell: objects, a scheduler, and kubelets."""

from dataclasses import replace
from math import inf

from drawbar_api import wire
from drawbar_api.job import parse_job
from drawbar_operator.lifecycle import Create, Delete, Exit, Pod, Problem, Relabel, Ungate
from drawbar_operator.placement import read_node
from drawbar_operator.revisions import pod_revision
from tests.lifecycle.simulation import changed
from tests.lifecycle.simulation.workers import Training, Worker


def _node(number):
    labels = {"drawbar.dev/rack": "ab"[number // 4], "drawbar.dev/nvlink-size": "1" if number == 3 else "2"}
    ready = [{"type": "Ready", "status": "True"}]
    status = {"allocatable": {"nvidia.com/gpu": "2", "pods": "100"}, "conditions": ready}
    return read_node({"metadata": {"name": f"n{number}", "labels": labels}, "spec": {}, "status": status})


NODES = {node.name: node for node in map(_node, range(7))}


class Job:
    """Each of its pods fills a node."""

    def __init__(self, name, spec, priority=0):
        self.name, self.priority = name, priority
        self.raw = {
            "apiVersion": "drawbar.dev/v1alpha1",
            "kind": "TrainingJob",
            "metadata": {"name": name, "uid": name, "generation": 1, "annotations": {}},
            "spec": spec,
        }
        self.stored = parse_job(self.raw)
        self.workers = {}  # by pod name, also those whose pod object is gone
        self.training = Training(self.stored.folder)

    def edit(self, **spec):
        self.raw["spec"] = self.raw["spec"] | spec
        self.raw["metadata"]["generation"] += 1
        self._reread()

    def annotate(self, annotations):
        self.raw["metadata"]["annotations"] = annotations
        self._reread()

    def _reread(self):
        self.stored = parse_job(self.raw).model_copy(update={"status": self.stored.status})

    def present(self):
        return [worker for worker in self.workers.values() if not worker.pod.gone]


class Cluster:
    def __init__(self, random):
        self.random = random
        self.now = 1_000_000.0
        self.nodes = dict(NODES)
        self.jobs = []
        self.dead_since = {}  # by node
        self.foreign = set()  # nodes filled by someone else's pod
        self.rejecting = set()
        self._serial = 0

    def apply(self, job, action, gang):
        if worker := job.workers.get(action.name):
            worker.stale = 0, None  # the answer to a write is current
        match action:
            case Create(name, index, node):
                self._serial += 1
                revision = pod_revision(job.stored.spec)
                pod = Pod(f"p{self._serial}", name, index, node, revision, self.now, "", True, False, False)
                job.workers[name] = Worker(pod, gang)
            case Ungate():
                worker.pod = changed(worker.pod, gated=False)
            case Relabel(_, index):
                worker.pod = changed(worker.pod, index=index)
            case Delete(_, grace):
                self.delete(worker, grace)

    def delete(self, worker, grace, disruption=None):
        pod = worker.pod
        gone = pod.gone or grace == 0 or not pod.bound or pod.finished
        worker.pod = changed(pod, deleting=True, gone=gone, disruption=disruption or pod.disruption)
        worker.gone_by = min(worker.gone_by or inf, self.now + grace)

    def occupants(self, node):
        pods = [worker.pod for job in self.jobs for worker in job.present()]
        return [pod for pod in pods if pod.node == node and not pod.finished]

    def power_off(self, node):
        self.dead_since.setdefault(node, self.now)
        for job in self.jobs:
            for worker in job.workers.values():
                worker.alive = worker.alive and worker.pod.node != node

    def power_on(self, node):
        if self.dead_since.pop(node, None):
            self.nodes[node] = replace(self.nodes[node], ready=True)

    def tick(self):
        for node, since in self.dead_since.items():
            if self.now - since > 50 and self.nodes[node].ready:
                self.nodes[node] = replace(self.nodes[node], ready=False)
        for job in self.jobs:
            for worker in job.workers.values():
                if worker.pod.gone and not worker.alive:
                    continue
                if worker.pod.node not in self.dead_since and self.random.random() < 0.85:
                    self._run_kubelet(job, worker)
            job.training.advance(list(job.workers.values()), self.now, self.random)

    def _run_kubelet(self, job, worker):
        pod, has_agent = worker.pod, job.stored.spec.launch == "PerRank"
        if pod.deleting or (pod.disruption and not pod.finished):
            worker.say(terminating=True)
            if worker.alive and (not worker.running or self.now >= (worker.gone_by or inf)):
                worker.outbox.append(worker.report)
                worker.exit(143, self.now)
            elif not worker.alive and pod.deleting:
                worker.pod = changed(pod, gone=True)
            elif not worker.alive:
                worker.exit(143, self.now)
        elif pod.gated or pod.finished:
            return
        elif not pod.started:
            self._start(worker, has_agent)
        elif not worker.alive:
            worker.pod = changed(pod, exit=Exit(255, "Unknown"), finished=True)
        elif not has_agent and not worker.running:
            worker.exit(0 if worker.report.state == "Succeeded" else 1, self.now)

    def _start(self, worker, has_agent):
        pod = worker.pod
        if pod.node in self.foreign or any(
            other.bound and other != pod for other in self.occupants(pod.node)
        ):
            worker.pod = changed(pod, waiting=Problem("Unschedulable", "Insufficient nvidia.com/gpu"))
        elif pod.node in self.rejecting:
            refusal = Exit(None, "UnexpectedAdmissionError", "no healthy devices", rejected=True)
            worker.pod = changed(pod, bound=True, waiting=None, exit=refusal, finished=True)
        else:
            worker.pod, worker.alive = changed(pod, bound=True, started=True, waiting=None, ip=pod.id), True
            if not has_agent:
                worker.start(wire.Attempt(worker.gang[0], pod.index, worker.gang[1], "", 0), self.now)
