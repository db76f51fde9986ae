"""The decision while it is being made: the policies take turns writing on it."""

from drawbar_api import wire
from drawbar_api.status import JobStatus, Phase
from drawbar_api.units import format_time
from drawbar_operator.lifecycle.model import Action, Event, Need, Pod, Problem, World
from drawbar_operator.revisions import attempt_revision, digest, pod_revision


class Draft:
    def __init__(self, world: World) -> None:
        self.world = world
        self.job = world.job
        self.spec = world.job.spec
        self.now = world.now
        self.status = JobStatus.model_validate(world.job.status.model_dump())  # a quick deep copy
        self.control = self.status.control
        self.revision = attempt_revision(self.spec)
        self.pod_revision = pod_revision(self.spec)
        self.pods = {pod.id: pod for pod in world.pods}
        self.retired = {id for id in self.control.retired if id in self.pods and not self.pods[id].gone}

        self.actions: list[Action] = []
        self.events: list[Event] = []
        self.need: Need | None = None
        self.why: Problem | None = None  # the job is not training; None keeps the last word on it
        self.warning: str = ""  # while it is
        self.hung = False

    @property
    def has_agents(self) -> bool:
        """An edit of `launch` does not change the attempt that it stops."""
        return self.control.active.has_agents if self.control.active else self.spec.launch == "PerRank"

    @property
    def expects_steps(self) -> bool:
        """Before its ranks have said whether they use a Run."""
        return self.spec.train is not None or self.control.stepping_command == digest(self.spec.command)

    @property
    def phase_before_running(self) -> Phase:
        return "Starting" if self.control.interrupted_at is None else "Recovering"

    def members(self) -> list[Pod | None]:
        """The running attempt's pods by index; None for one that has vanished."""
        return [self.pods.get(id) for id in self.control.active.members] if self.control.active else []

    def held(self) -> list[Pod]:
        """The pods that the job can go on using."""
        return [pod for pod in self.pods.values() if not pod.leaving and pod.id not in self.retired]

    def report_of(self, pod: Pod | None) -> wire.Report | None:
        """What its agent says about the latest attempt."""
        report = pod.report if pod else None
        return report if report and report.attempt == self.status.attempt > 0 else None

    def fault_of(self, pod: Pod) -> str | None:
        """Placement gives a job with no GPUs nodes whose GPUs are sick."""
        return pod.node_fault if self.spec.workers.gpus_per_worker else None

    def retire(self, *pods: Pod) -> None:
        self.retired.update(pod.id for pod in pods if not pod.gone)

    def note(self, reason: str, message: str, warning: bool = False) -> None:
        self.events.append(Event(reason, message, warning))

    def enter(self, phase: Phase, why: Problem | None = None) -> None:
        self.why = why or self.why
        left = self.status.phase
        if phase == left:
            return
        if left is not None:
            self.close_period()
        self.status.phase, self.control.phase_since = phase, self.now
        if self.status.finished:
            self.status.completion_time = format_time(self.now)

    def close_period(self) -> None:
        """Books the time spent in the current phase."""
        phase, elapsed = self.status.phase, max(0.0, self.now - self.control.phase_since)
        if phase == "Queued":
            self.control.queued_seconds += elapsed
        if phase and self.status.start_time:
            self.control.seconds[phase] = self.control.seconds.get(phase, 0) + elapsed
        self.control.phase_since = self.now

    def fail(self, reason: str, message: str) -> None:
        self.enter("Failed", Problem(reason, message))
        self.note(reason, f"The job failed: {message}", warning=True)
