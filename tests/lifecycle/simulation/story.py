"""One seeded sequence of faults, told to its end."""

from collections import Counter
from dataclasses import replace
from random import Random

from drawbar_api.names import CHECKPOINT_REQUEST_ANNOTATION
from drawbar_operator.lifecycle import Problem
from tests.lifecycle.simulation.cluster import Cluster, Job
from tests.lifecycle.simulation.operator import Operator
from tests.lifecycle.simulation.promises import Promises
from tests.lifecycle.simulation.workers import TOTAL_STEPS

HARMLESS = ("restart_operator", "operator_outage", "flaky_api", "request_checkpoint")
MAINTENANCE = ("delete_pod", "delete_all_pods", "evict", "node_pressure", "sicken_node")
PLANNED = (*MAINTENANCE, "edit", "resize", "suspend", "preempt")
OBSTACLES = ("foreign_pod", "reject_pods")
LOSSES = ("destroy_pod", "power_off")
OWN_FAULTS = ("kill_rank", "kill_agent", "hang")
MOODS = [HARMLESS, HARMLESS + PLANNED + OBSTACLES, HARMLESS + PLANNED + OBSTACLES + LOSSES + OWN_FAULTS]


def _spec(random, count):
    per_pod = random.random() < 0.15
    workers = {"count": count, "gpusPerWorker": 2, "spares": 0 if per_pod else random.choice([0, 0, 1])}
    return {
        "command": ["python", "train.py"],
        "launch": "PerPod" if per_pod else "PerRank",
        "workers": workers | random.choice([{}, {"min": 1}]),
        "placement": random.choice([{}, {"nvlink": "Required", "within": "rack"}]),
        "checkpoint": {"claimName": "checkpoints"},
        "recovery": {"maxConsecutiveFailures": 20, "gracePeriod": "40s"},
    }


class Story:
    def __init__(self, seed):
        self.random = Random(seed)
        self.cluster = Cluster(self.random)
        self.promises = Promises(self.cluster)
        self.job = Job("job", _spec(self.random, self.random.randint(1, 3)))
        self.cluster.jobs.append(self.job)
        self.operator = Operator(self.cluster, self.promises)
        self.kinds = self.random.choices(MOODS, weights=[1, 3, 4])[0]
        self.struck = Counter()
        self.later = []
        self.requested = None

    def tell(self):
        cluster, random, faults = self.cluster, self.random, self.random.randint(1, 4)
        for _ in range(600):
            quiet = all(job.stored.status.phase != "Running" for job in cluster.jobs) or cluster.dead_since
            cluster.now += 4 if quiet else 1
            if faults and not self.job.stored.status.finished and random.random() < 0.2:
                faults -= 1
                kind = random.choice(self.kinds)
                self.struck[kind] += 1
                getattr(self, kind)()
            due, self.later = self.later, [entry for entry in self.later if entry[0] > cluster.now]
            for when, undo in due:
                if when <= cluster.now:
                    undo()
            cluster.tick()
            if self.operator:
                self.operator.tick()
            if all(job.stored.status.finished and not _running_pods(job) for job in cluster.jobs):
                return
        raise AssertionError(f"the job never ends: {self.job.stored.status}")

    def check_ending(self):
        status, training, struck = self.job.stored.status, self.job.training, self.struck
        assert all(job.stored.status.phase == "Succeeded" for job in self.cluster.jobs), status.message
        assert training.saved == TOTAL_STEPS
        assert len(training.barriers) <= struck["request_checkpoint"], "a request yields one checkpoint"
        assert status.control.answered_request == self.requested
        if self.job.stored.spec.launch == "PerRank" or not any(struck[kind] for kind in LOSSES):
            own_faults = sum(struck[kind] for kind in OWN_FAULTS)
            assert status.restarts.failures <= own_faults, "only the job's own faults spend its budget"
        if not any(struck[kind] for kind in LOSSES + OWN_FAULTS):
            assert training.steps_made == TOTAL_STEPS, "a planned stop loses no step"
        assert "Terminated" not in status.restarts.reasons, "every signal is explained"
        if struck.keys() <= {"evict", "node_pressure", "request_checkpoint"}:
            assert status.restarts.reasons.keys() <= {"Evicted"}, "an eviction is called one"
        if struck.keys() <= set(HARMLESS):
            assert status.attempt == 1, "nothing restarts for the operator's troubles"

    def _after(self, most_seconds, undo):
        self.later.append((self.cluster.now + self.random.uniform(1, most_seconds), undo))

    def _some(self, workers):
        """None or one."""
        return self.random.sample(workers, min(len(workers), 1))

    def _delay_watch(self, worker):
        """So that its agent's report of the signal may come first."""
        if worker.running and self.job.stored.spec.launch == "PerRank":
            worker.stale = self.cluster.now + self.random.uniform(0, 5), worker.watched(self.cluster.now)

    def _a_node(self):
        used = [worker.pod.node for worker in self.job.present()]
        return self.random.choice(used * 3 + list(self.cluster.nodes))

    def restart_operator(self):
        self.operator = Operator(self.cluster, self.promises)

    def operator_outage(self):
        self.operator = None
        self._after(60, self.restart_operator)

    def flaky_api(self):
        if operator := self.operator:
            operator.failure_rate = 0.5
            self._after(30, lambda: setattr(operator, "failure_rate", 0))

    def request_checkpoint(self):
        self.requested = str(self.cluster.now)
        self.job.annotate({CHECKPOINT_REQUEST_ANNOTATION: self.requested})

    def delete_pod(self, grace=300, disruption=None):
        for worker in self._some(self.job.present()):
            self._delay_watch(worker)
            self.cluster.delete(worker, grace, disruption)

    def evict(self):
        self.delete_pod(disruption=Problem("Evicted", "the node is being drained"))

    def node_pressure(self):
        """The kubelet ends the pod, and nobody deletes it."""
        for worker in self._some([worker for worker in self.job.present() if worker.alive]):
            self._delay_watch(worker)
            worker.pod = replace(worker.pod, disruption=Problem("Evicted", "the node is low on memory"))

    def destroy_pod(self):
        self.delete_pod(grace=0)

    def delete_all_pods(self):
        for worker in self.job.present():
            self.cluster.delete(worker, 300)

    def edit(self):
        value = str(self.cluster.now)
        self.job.edit(**self.random.choice([{"command": ["python", value]}, {"image": value}]))

    def resize(self):
        self.job.edit(workers=self.job.raw["spec"]["workers"] | {"count": self.random.randint(1, 3)})

    def suspend(self):
        self.job.edit(suspend=True)
        self._after(20, lambda: self.job.edit(suspend=False))

    def sicken_node(self):
        nodes, name = self.cluster.nodes, self._a_node()
        nodes[name] = replace(nodes[name], fault="GpuXid")
        self._after(90, lambda: nodes.update({name: replace(nodes[name], fault=None)}))

    def preempt(self):
        spec = _spec(self.random, self.random.randint(5, 7)) | {"placement": {}}
        self.cluster.jobs.append(Job(f"urgent{len(self.cluster.jobs)}", spec, priority=1))

    def foreign_pod(self):
        node = self._a_node()
        if not any(pod.bound for pod in self.cluster.occupants(node)):
            self.cluster.foreign.add(node)
            self._after(60, lambda: self.cluster.foreign.discard(node))

    def reject_pods(self):
        node = self._a_node()
        self.cluster.rejecting.add(node)
        self._after(60, lambda: self.cluster.rejecting.discard(node))

    def power_off(self):
        node = self._a_node()
        self.cluster.power_off(node)
        self._after(120, lambda: self.cluster.power_on(node))

    def _running(self):
        return self._some([worker for worker in self.job.present() if worker.running])

    def kill_rank(self):
        for worker in self._running():
            worker.fail(self.cluster.now, "Killed")

    def kill_agent(self):
        for worker in self._running():
            worker.exit(137, self.cluster.now)

    def hang(self):
        for worker in self._running():
            worker.hung = True


def _running_pods(job):
    return [worker for worker in job.present() if not (worker.pod.finished or worker.pod.deleting)]
