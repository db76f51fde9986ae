"""Pods with their agents, and the training that they do together."""

from collections import deque
from dataclasses import dataclass, field

from drawbar_api import wire
from drawbar_operator.lifecycle import Exit, Pod
from tests.lifecycle.simulation import changed

TOTAL_STEPS = 12


@dataclass
class Worker:
    pod: Pod  # as the API server has it
    gang: tuple  # (attempt, size) for a PerPod pod
    gone_by: float | None = None
    stale: tuple = (0, None)  # until then, the operator's watch still shows this pod
    alive: bool = False
    directive: wire.Directive | None = None
    report: wire.Report = field(default_factory=wire.Report)
    attempt: wire.Attempt | None = None
    hung: bool = False
    stepped_at: float = 0
    inbox: deque = field(default_factory=deque)
    outbox: deque = field(default_factory=deque)

    @property
    def running(self):
        return self.alive and self.report.state == "Running"

    def watched(self, now):
        until, pod = self.stale
        return pod if now < until else self.pod

    def say(self, **changes):
        self.report = changed(self.report, **changes)

    def fail(self, now, reason="ExitCode", secondary=False):
        self.say(
            state="Failed", failure=wire.Failure(reason, "it broke", now, exit_code=1, secondary=secondary)
        )

    def exit(self, code, now):
        self.alive = False
        self.pod = changed(self.pod, exit=Exit(code, "Error", time=now), finished=True)

    def start(self, attempt, now):
        self.attempt, self.hung, self.stepped_at = attempt, False, now
        kept = self.report
        self.report = wire.Report(
            attempt.number, "Running", kept.prepared, 1, kept.terminating, uses_run=True
        )

    def obey(self, directive, now):
        self.directive = directive
        if directive.exit is not None:
            self.exit(directive.exit, now)
            return
        if self.report.prepared != directive.program.revision:
            self.say(prepared=directive.program.revision)
        wanted = directive.attempt
        if self.running and (wanted is None or wanted.number > self.report.attempt):
            self.say(state="Halted")
        if wanted and wanted.number > self.report.attempt and not self.report.terminating:
            self.start(wanted, now)

    def barrier(self):
        directive = self.directive
        current = directive and directive.attempt and directive.attempt.number == self.report.attempt
        return directive.barrier if current else None


class Training:
    """One job's ranks and folder. They step only when all are there, as collectives make them."""

    def __init__(self, folder):
        self.folder = folder
        self.epoch = self.step = self.saved = self.steps_made = 0
        self.barriers = []

    def advance(self, workers, now, random):
        for number in {worker.report.attempt for worker in workers if worker.running}:
            peers = [worker for worker in workers if worker.report.attempt == number]
            running = [worker for worker in peers if worker.running]
            if len(running) == running[0].attempt.workers and not any(worker.hung for worker in running):
                assert sorted(worker.attempt.worker for worker in running) == list(range(len(running)))
                self._step(number, running, now)
            else:
                self._wait(number, running, peers, now, random)

    def _wait(self, number, running, peers, now, random):
        broken = any(worker.report.state != "Running" or worker.pod.exit for worker in peers)
        for worker in running:
            barrier = worker.barrier()
            if self.epoch != number and (worker.report.terminating or (barrier and barrier.stop)):
                worker.say(state="Stopped")
            elif broken and not worker.hung and random.random() < 0.5:
                worker.fail(now, secondary=True)
            elif now - worker.stepped_at > 100:
                worker.fail(now, "Hang", secondary=not worker.hung)
            elif worker.report.progress:
                worker.say(progress=changed(worker.report.progress, since_step=now - worker.stepped_at))

    def _step(self, number, running, now):
        changes = {}
        if number < self.epoch:
            for worker in running:
                worker.fail(now, "Fenced")
            return
        if number > self.epoch:
            self.epoch, self.step = number, self.saved
            changes["resumed"] = wire.Resumed(self.step, self._path() if self.step else None)
        if self.step < TOTAL_STEPS:
            self.step += 1
            self.steps_made += 1
        heard = [barrier for worker in running if (barrier := worker.barrier())]
        stop = any(barrier.stop for barrier in heard) or any(worker.report.terminating for worker in running)
        asked = next((barrier for barrier in heard if not barrier.stop), None)
        if stop or (asked and asked.id not in self.barriers) or self.step % 4 == 0:
            self.saved = self.step
            changes["commit"] = wire.Commit(self.step, self._path(), now)
        if asked:
            self.barriers += [] if asked.id in self.barriers else [asked.id]
            changes["barrier"] = wire.BarrierOutcome(asked.id, self.saved)
        if stop or self.step == TOTAL_STEPS:
            changes["state"] = "Stopped" if stop else "Succeeded"
        progress = wire.Progress(self.step, TOTAL_STEPS, loss=1.0, step_seconds=1)
        for worker in running:
            worker.stepped_at = now
            worker.say(progress=progress, **changes)

    def _path(self):
        return f"{self.folder}/step-{self.step:09}"
