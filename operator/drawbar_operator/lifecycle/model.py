"""What the lifecycle is told, and what it answers. Times are seconds since the epoch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from drawbar_api import names, wire
from drawbar_api.job import TrainingJob
from drawbar_api.status import JobStatus, PlacementStatus
from drawbar_operator.placement import Grant, Preempted, Slot, Wait


@dataclass(frozen=True)
class Problem:
    reason: str
    message: str
    fatal: bool = False


@dataclass(frozen=True)
class Exit:
    """How a pod's trainer container ended, or the pod before that container ran."""

    code: int | None
    reason: str = ""
    message: str = ""
    time: float = 0
    rejected: bool = False  # by its node, before anything ran

    @property
    def vanished(self) -> bool:
        """The kubelet found the container missing, as after a reboot."""
        return self.reason in ("ContainerStatusUnknown", "Unknown")


@dataclass(frozen=True)
class Pod:
    id: str  # short, and never used again
    name: str
    index: int | None  # None: a spare
    node: str
    revision: str
    created: float
    ip: str = ""
    gated: bool = False
    bound: bool = True
    started: bool = True  # its trainer container has run
    waiting: Problem | None = None  # why it has not
    exit: Exit | None = None
    finished: bool = False  # nothing in it runs any more
    deleting: bool = False
    gone: bool = False  # deleted, and remembered for its last report
    disruption: Problem | None = None  # its DisruptionTarget condition
    node_ready: bool = True
    node_fault: str | None = None
    report: wire.Report | None = None
    heard_at: float = 0
    connected: bool = False
    connected_at: float = 0
    seen_started_at: float | None = None  # by the operator's clock, since a node's may be wrong

    @property
    def signalled(self) -> bool:
        return self.report is not None and self.report.terminating

    @property
    def ousted(self) -> bool:
        """Kubernetes says that it is to go."""
        return self.deleting or self.gone or self.disruption is not None

    @property
    def leaving(self) -> bool:
        return self.ousted or self.signalled


@dataclass(frozen=True)
class Need:
    """What the job asks of placement."""

    workers: Mapping[int, Slot]
    spares: tuple[Slot, ...]
    running: bool
    may_grow: bool
    leaving: frozenset[str]
    avoid: frozenset[str]
    generation: int


@dataclass(frozen=True)
class Offer:
    """Placement's answer. It is used only while the job still has the need that it answers."""

    need: Need
    outcome: Grant | Wait | Preempted | None  # None: nothing to change
    summary: PlacementStatus | None = None  # of the workers granted, or else of those held
    serial: str = ""  # ends the names of new pods


@dataclass(frozen=True)
class Timings:
    silence: float = 15  # an agent unheard for this long may be dead
    grow_after: float = 60  # an attempt runs this long before it is stopped to grow
    straggler_after: float = 60  # a worker is slow for this long before it is named


@dataclass(frozen=True)
class World:
    job: TrainingJob
    pods: Sequence[Pod]
    now: float
    listening_since: float = 0  # agents could not be heard before this
    offer: Offer | None = None
    blocker: Problem | None = None  # why no pod can be created now
    volume_root: str = names.VOLUME_ROOT
    timings: Timings = Timings()


@dataclass(frozen=True)
class Create:
    name: str
    index: int | None
    node: str


@dataclass(frozen=True)
class Relabel:
    name: str
    index: int | None


@dataclass(frozen=True)
class Ungate:
    name: str


@dataclass(frozen=True)
class Delete:
    name: str
    grace: float


@dataclass(frozen=True)
class DeleteJob:
    pass


Action = Create | Relabel | Ungate | Delete | DeleteJob


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class Decision:
    status: JobStatus
    actions: Sequence[Action] = ()
    events: Sequence[Event] = ()
    directives: Mapping[str, wire.Directive] = field(default_factory=dict)  # by pod id
    need: Need | None = None
