"""One job under the real lifecycle and placement, where nothing goes wrong until a test says so.

Pods start at once and agents obey at once. Ranks make steps and reach barriers only when told to.
Each pod fills a node, and the nodes are n0, n1 and so on.
"""

import json
from dataclasses import replace

from drawbar_api import wire
from drawbar_api.job import parse_job
from drawbar_api.names import CHECKPOINT_REQUEST_ANNOTATION
from drawbar_api.status import JobStatus, PlacementStatus
from drawbar_operator.lifecycle import Create, Delete, Exit, Offer, Pod, Relabel, Ungate, World, decide
from drawbar_operator.placement import Demand, Grant, Preempted, Usage, read_node, read_request, schedule
from drawbar_operator.revisions import pod_revision
from tests.api.bad_jobs import manifest
from tests.api.jobs import CLAIM, patched

_SPEC = {"workers": {"count": 2, "gpusPerWorker": 1}, "checkpoint": CLAIM}
_POD = {"spec": {"containers": [{"name": "trainer", "resources": {"limits": {"cpu": 1}}}]}}
_NODE = {"allocatable": {"cpu": "1", "nvidia.com/gpu": "1"}}


def failure(reason="ExitCode", time=0, **fields):
    return wire.Failure(reason, "it broke", time, **{"exit_code": 1} | fields)


VICTIM = failure(time=1, secondary=True)
OWN, DISRUPTION = (1, 0), (0, 1)  # as `Scene.restarts` counts one of each


class Scene:
    def __init__(self, nodes=4, fates=None, uses_run=True, blocker=None, **spec):
        self.raw = patched(manifest(**patched(_SPEC, spec)), {"metadata": {"uid": "uid", "generation": 1}})
        self.job, self.status = parse_job(self.raw), JobStatus()
        self.now = self.stepped_at = self.listening_since = 1_000_000.0
        self.nodes = {}
        self.add_nodes(nodes)
        self.fates = fates or {}  # by node: what becomes of a pod there, in place of starting
        self.uses_run, self.blocker = uses_run, blocker
        self.mute = set()  # nodes that neither the operator nor the API server can reach
        self.unkillable = set()  # pods whose ranks outlive SIGKILL
        self.hung_up = set()  # pods whose agents are dialling again
        self.slow_imports = False
        self.pods, self.directives, self.actions, self.events = {}, {}, [], []
        self.step = self.saved = 0
        self._heard, self._offer, self._taken = {}, None, None
        self._connected_at = {}
        self.settle()

    # What tests look at.

    @property
    def state(self):
        """The phase, and the reason that `kubectl describe` gives for it."""
        return self.status.phase, self.status.condition("Running").reason

    @property
    def last(self):
        return self.status.last_interruption

    @property
    def restarts(self):
        return self.status.restarts.failures, self.status.restarts.disruptions

    @property
    def avoided(self):
        return {entry.node: entry.reason for entry in self.status.avoided_nodes}

    def live(self):
        return [pod for pod in self.pods.values() if not (pod.deleting or pod.gone or pod.finished)]

    def worker(self, index):
        """None is the spare."""
        return [pod for pod in self.live() if pod.index == index][-1]

    def names(self):
        return [pod.name for pod in sorted(self.live(), key=lambda pod: (pod.index is None, pod.index))]

    def told(self, index):
        return self.directives[self.worker(index).id]

    def noted(self, reason):
        return [event.message for event in self.events if event.reason == reason]

    # What happens. Each of these lets the operator act until it has nothing more to do.

    def wait(self, seconds):
        self.now += seconds
        return self.settle()

    def steps(self, count=1, seconds=1, save=False, compute=None):
        self.now = self.stepped_at = self.now + count * seconds
        self.step += count
        for pod in self._running():
            computing = compute[pod.index] if compute else None
            progress = wire.Progress(
                self.step, 100, 2.5, None, 10, seconds, computing, 0, self.step * seconds
            )
            self._say(pod, progress=progress, **(self._commit() if save else {}))
        return self.settle()

    def barrier(self, error=""):
        """The ranks reach the barrier that they were asked for."""
        for pod in self._running():
            asked = self.directives[pod.id].barrier
            outcome = wire.BarrierOutcome(asked.id, self.step, error)
            state = "Stopped" if asked.stop else "Running"
            self._say(pod, barrier=outcome, state=state, **({} if error else self._commit()))
        return self.settle()

    def say(self, *indexes, **changes):
        """With no index, every agent whose ranks run."""
        for pod in map(self.worker, indexes) if indexes else self._running():
            self._say(pod, **changes)
        return self.settle()

    def fail(self, failures):
        for index, what in failures.items():
            self._say(self.worker(index), state="Failed", failure=what)
        return self.settle()

    def crash(self, index=0, times=1, **fields):
        """Ends with the ranks running again, unless the job has failed."""
        for _ in range(times):
            self.fail({index: failure(**fields)})
            self.wait(max(0, self.status.control.not_before - self.now))
        return self

    def change(self, index, **changes):
        self.update(self.worker(index).name, **changes)
        return self.settle()

    def exit(self, index, code, reason="Error", **fields):
        return self.change(index, exit=Exit(code, reason, **fields), finished=True)

    def node(self, name, **changes):
        self.nodes[name] = replace(self.nodes[name], **changes)
        return self.settle()

    def edit(self, **spec):
        return self._patch({"spec": spec, "metadata": {"generation": self.job.metadata.generation + 1}})

    def request(self, value):
        return self._patch({"metadata": {"annotations": {CHECKPOINT_REQUEST_ANNOTATION: value}}})

    def preempt(self, *indexes):
        self._taken = Preempted("default/urgent", frozenset(self.worker(index).name for index in indexes))
        for index in indexes:
            self.nodes[self.worker(index).node] = replace(self.nodes[self.worker(index).node], cordoned=True)
        return self.settle()

    def restart_operator(self, after=0):
        """No agent reaches the new one before `reconnect`."""
        self.now = self.listening_since = self.now + after
        self._heard, self._offer, self.directives, self.mute = {}, None, {}, set(self.nodes)
        self._connected_at = {}
        return self.settle()

    def reconnect(self, *indexes):
        self.mute -= {self.worker(index).node for index in indexes} or set(self.nodes)
        return self.settle()

    # These two leave the operator to its next pass.

    def update(self, name, **changes):
        self.pods[name] = replace(self.pods[name], **changes)

    def add_nodes(self, count):
        for number in range(len(self.nodes), len(self.nodes) + count):
            self.nodes[f"n{number}"] = read_node({"metadata": {"name": f"n{number}"}, "status": _NODE})

    # The rest of the world.

    def settle(self):
        for _ in range(100):
            before = self.status, dict(self.pods), self._offer
            self._pass()
            if before == (self.status, self.pods, self._offer):
                return self
        raise AssertionError(f"the operator never comes to rest: {self.actions[-4:]}")

    def _patch(self, patch):
        self.raw = patched(self.raw, patch)
        self.job = parse_job(self.raw)
        return self.settle()

    def _say(self, pod, **changes):
        self.update(pod.name, report=replace(self.pods[pod.name].report, **changes))

    def _running(self):
        return [pod for pod in self.pods.values() if _runs(pod) and not (pod.gone or pod.finished)]

    def _commit(self):
        self.saved = self.step
        return {"commit": wire.Commit(self.step, self._path(), self.now, 1000, 0.5, "direct")}

    def _path(self):
        return f"default/job/step-{self.saved:09}"

    def _view(self, pod):
        if pod.report and pod.node not in self.mute and not (pod.gone or pod.finished):
            progress = pod.report.progress and replace(
                pod.report.progress, since_step=self.now - self.stepped_at
            )
            self._heard[pod.id] = replace(pod.report, progress=progress), self.now
        report, heard_at = self._heard.get(pod.id, (None, 0))
        node, connected = (
            self.nodes[pod.node],
            report is not None and not (pod.finished or pod.name in self.hung_up),
        )
        link = {"report": report, "heard_at": heard_at, "connected": connected}
        link["connected_at"] = self._connected_at.setdefault(pod.id, self.now) if connected else 0
        return replace(pod, node_ready=node.ready, node_fault=node.fault, **link)

    def _pass(self):
        job, pods = (
            self.job.model_copy(update={"status": self.status}),
            list(map(self._view, self.pods.values())),
        )
        decision = decide(World(job, pods, self.now, self.listening_since, self._offer, self.blocker))
        self.status = JobStatus.model_validate_json(json.dumps(decision.status.to_json(), allow_nan=False))
        self.directives, self.need = decision.directives, decision.need
        self.actions += decision.actions
        self.events += decision.events
        for action in decision.actions:
            self._apply(action)
        for pod in list(self.pods.values()):
            if pod.node not in self.mute and not pod.gone:
                self._run(pod)
        self._offer = self.need and self._place(self.need)

    def _apply(self, action):
        match action:
            case Create(name, index, node):
                pod = Pod(name, name, index, node, pod_revision(self.job.spec), self.now)
                self.pods[name] = replace(pod, gated=True, bound=False, started=False)
            case Ungate(name):
                self.update(name, gated=False)
            case Relabel(name, index):
                self.update(name, index=index)
            case Delete(name):
                self.update(name, deleting=True)

    def _run(self, pod):
        has_agent, directive = self.job.spec.launch == "PerRank", self.directives.get(pod.id)
        if pod.deleting and not _runs(pod):
            self.update(pod.name, gone=True)
        elif pod.gated or pod.finished:
            return
        elif not pod.started:
            started = {
                "started": True,
                "seen_started_at": self.now,
                "ip": f"ip-{pod.name}",
                "report": wire.Report(port=1) if has_agent else None,
            }
            self.update(pod.name, **{"bound": True} | self.fates.get(pod.node, started))
        elif pod.report and directive:
            self._obey(pod, directive)

    def _obey(self, pod, directive):
        if directive.exit is not None:
            self.update(pod.name, exit=Exit(directive.exit), finished=True)
        elif directive.attempt and directive.attempt.number > pod.report.attempt:
            self.step, self.stepped_at = self.saved, self.now
            resumed = (
                wire.Resumed(self.saved, self._path() if self.saved else None) if self.uses_run else None
            )
            report = wire.Report(
                directive.attempt.number, "Running", port=1, uses_run=self.uses_run, resumed=resumed
            )
            self.update(pod.name, report=report)
        elif _runs(pod) and directive.attempt is None and pod.name not in self.unkillable:
            self._say(pod, state="Halted")
        elif not self.slow_imports:
            self._say(pod, prepared=directive.program.revision)

    def _place(self, need):
        request = read_request(self.job.spec, _POD, avoid=need.avoid)
        room = request.worker.resources
        usage = [
            Usage("default", pod.name, pod.node, room, "uid", self.now if pod.deleting else None)
            for pod in self.pods.values()
            if not (pod.gone or pod.finished)
        ]
        holdings = {
            name: getattr(need, name) for name in ("workers", "spares", "running", "may_grow", "leaving")
        }
        outcomes = schedule([Demand("uid", "job", request, **holdings)], self.nodes.values(), usage, self.now)
        outcome, self._taken = self._taken or outcomes.get("uid"), None
        size = len(outcome.workers if isinstance(outcome, Grant) else need.workers)
        return Offer(need, outcome, PlacementStatus(workers=size), f"{len(self.pods):02}")


def _runs(pod):
    return pod.report is not None and pod.report.state == "Running"
