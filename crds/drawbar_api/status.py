"""`status` of a TrainingJob: what users read, and the operator's durable memory."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from drawbar_api.base import Model

Phase = Literal["Queued", "Starting", "Running", "Recovering", "Suspended", "Succeeded", "Failed"]
Share = Literal["All", "Some", "None"]
Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]


class StatusModel(Model):
    # A newer operator may have written fields that this one does not know.
    model_config = ConfigDict(extra="ignore", frozen=False)


class Condition(StatusModel):
    type: str
    """Placed, Running, Suspended, Succeeded, Failed, Checkpointing or Straggler."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str
    """Why, in one CamelCase word."""
    message: str = ""
    """Why, in a sentence."""
    last_transition_time: Time
    """When `status` last changed."""
    observed_generation: int = 0
    """The generation of the spec that it describes."""


class Restarts(StatusModel):
    failures: int = 0
    """Attempts that ended by the job's own fault."""
    disruptions: int = 0
    """Planned stops, lost pods and lost nodes. They spend no failure budget."""
    reasons: dict[str, int] = Field(default={})
    """Both kinds, counted by reason."""


class PlacementStatus(StatusModel):
    workers: int
    """Workers placed."""
    spares: int = 0
    """Spares placed."""
    spans: dict[str, int] = Field(default={})
    """How many domains the workers span at each level."""
    nvlink: Share = "None"
    """Which of the workers have their GPUs joined by NVLink."""
    gds: Share = "None"
    """Which of the workers are on nodes with GPUDirect Storage."""


class Progress(StatusModel):
    step: int = 0
    """Steps completed."""
    total_steps: int | None = None
    """Steps in all, where known."""
    loss: str | None = None
    """The latest training loss."""
    validation_loss: str | None = None
    """The latest validation loss."""
    tokens_per_second: int | None = None
    """Over all ranks."""
    goodput: str | None = None
    """The share of the time since the first start that went into steps that were kept."""


class CheckpointStatus(StatusModel):
    step: int
    """The state after this many steps."""
    path: str
    """Its folder, from the volume's root."""
    time: Time | None = None
    """When it was committed."""
    bytes: int = 0
    """Its size."""
    seconds: float = 0
    """How long it took to write."""
    io: str | None = None
    """The path that the bytes took: gds, kvikio, direct or buffered."""
    request: str | None = None
    """The last value of the checkpoint-request annotation that was honoured."""


class Interruption(StatusModel):
    time: Time
    """When the attempt ended."""
    reason: str
    """The first cause, in one CamelCase word."""
    message: str = ""
    """The first cause, in a sentence."""
    log_tail: str | None = None
    """The last lines from the rank that failed first."""
    worker: int | None = None
    """The worker where it began."""
    node: str | None = None
    """That worker's node."""
    exit_code: int | None = None
    """The exit code; 128 plus the number for a signal."""
    step: int = 0
    """The last step reported before it."""
    lost_steps: int = 0
    """Steps that have to be made again."""
    recovery_seconds: float | None = None
    """From the interruption to the next step."""


class AvoidedNode(StatusModel):
    node: str
    """The node's name."""
    reason: str
    """What happened there."""
    until: Time
    """When the job may use it again."""


class Straggler(StatusModel):
    worker: int
    """The slow worker."""
    node: str
    """Its node."""
    slowdown: float
    """Its compute time per step, over the median of the other workers'."""


class Stop(StatusModel):
    """A planned stop whose barrier has not ended."""

    reason: str
    message: str
    since: float
    worker: int | None = None
    node: str | None = None
    give_up: list[str] = Field(default=[])  # pods to retire once it has


class SlowWorker(StatusModel):
    worker: int
    since: float
    since_step: int


class ActiveAttempt(StatusModel):
    """The attempt whose ranks should be running."""

    members: list[str]  # pod ids, by worker index
    revision: str
    has_agents: bool = True
    master_addr: str = ""
    master_port: int = 0
    since: float
    resumed: bool = False
    running: bool = False
    request: str | None = None  # the checkpoint request that the ranks are being asked
    stop: Stop | None = None
    halting_since: float | None = None
    slow: SlowWorker | None = None


class Control(StatusModel):
    active: ActiveAttempt | None = None
    sized_for: str = ""  # the revision for which the number of workers was chosen
    stepping_command: str = ""  # a digest of the last command that reported steps
    answered_request: str | None = None
    requests: int = 0
    retired: list[str] = Field(default=[])  # pods that the job is done with, until they are seen to go
    consecutive_failures: int = 0
    failed_on: list[str] = Field(default=[])  # the nodes where the latest of those failures began
    suspect: str | None = None  # a node to leave if there is room elsewhere
    edited_at: float = 0
    moved_at: float = 0  # when a straggler was last moved
    not_before: float = 0
    interrupted_at: float | None = None
    phase_since: float = 0
    seconds: dict[str, float] = Field(default={})  # in each phase since the first start
    queued_seconds: float = 0  # also before it
    kept_seconds: float = 0
    saving_seconds: float = 0  # of the current attempt
    earlier_saving_seconds: float = 0


class JobStatus(StatusModel):
    conditions: Annotated[
        list[Condition],
        Field(json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}),
    ] = Field(default=[])
    """Standard conditions, keyed by type."""
    phase: Phase | None = None
    """A summary of the conditions."""
    message: str = ""
    """Why the job is not training, or a warning while it is."""
    observed_generation: int = 0
    """The generation of the spec that the operator has seen."""
    start_time: Time | None = None
    """When the ranks first started."""
    completion_time: Time | None = None
    """When the job succeeded or failed."""
    attempt: int = 0
    """Rises from 1 at every start of the ranks."""
    resumed_from: str | None = None
    """The checkpoint that the current attempt restored."""
    restarts: Restarts = Restarts()
    """How often the ranks were interrupted."""
    placement: PlacementStatus | None = None
    """What the workers' nodes really offer."""
    progress: Progress | None = None
    """As reported by `Run`, refreshed every few seconds."""
    checkpoint: CheckpointStatus | None = None
    """The newest committed checkpoint."""
    last_interruption: Interruption | None = None
    """What ended the last attempt that did not succeed."""
    avoided_nodes: list[AvoidedNode] = Field(default=[])
    """Nodes that the job keeps away from for now."""
    straggler: Straggler | None = None
    """A worker that has been slower than the others for a while."""
    control: Control = Control()
    """The operator's own memory of the job. Not part of the API."""

    def condition(self, kind: str) -> Condition | None:
        for condition in self.conditions:
            if condition.type == kind:
                return condition
        return None

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")
