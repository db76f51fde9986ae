"""`spec` of a TrainingJob. Defaults that depend on other fields are properties, and never stored."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from drawbar_api.base import Count, Duration, Model, ObjectName, Positive, Quantity, Rule, Text, stays_inside
from drawbar_api.names import GPU_RESOURCE
from drawbar_api.train import Train
from drawbar_api.units import parse_duration

MAX_WORKERS = 4096

Level = Literal["zone", "block", "rack", "nvlinkDomain", "node"]
Need = Literal["Required", "Preferred", "Ignored"]
WorkerCount = Annotated[int, Field(ge=1, le=MAX_WORKERS)]
Argument = Annotated[str, Field(max_length=131072)]  # Linux takes no longer one


def _without_gpus(amounts: dict[str, Any]) -> dict[str, Any]:
    if GPU_RESOURCE in amounts:
        raise ValueError(f"ask for GPUs with gpusPerWorker, not with {GPU_RESOURCE} in resources")
    return amounts


# No Rule, since CEL cannot see into a map of untyped values.
Amounts = Annotated[
    dict[str, Quantity],
    Field(max_length=64, json_schema_extra={"not": {"required": [GPU_RESOURCE]}}),
    AfterValidator(_without_gpus),
]

_LAUNCHER = "(^|/)(torchrun|deepspeed|accelerate|mpirun)$"
_LAUNCHER_MODULES = ["torch.distributed.run", "torch.distributed.launch"]


def _positive(field: str) -> Rule:
    return Rule(
        f"{field} must be longer than 0s",
        f"!has(self.{field}) || self.{field}.matches('[1-9]')",
        lambda model: parse_duration(model.to_json().get(field, "1s")) > 0,
    )


class EnvVar(Model):
    name: Text
    """The variable's name."""
    value: Argument | None = None
    """Its value. Quote numbers."""
    value_from: dict[str, Any] | None = None
    """A source for the value, such as `secretKeyRef`, as in a container."""


class Resources(Model):
    requests: Amounts | None = None
    """As in a container."""
    limits: Amounts | None = None
    """As in a container, but ask for GPUs with `gpusPerWorker`."""
    claims: Annotated[list[dict[str, Any]], Field(max_length=64)] | None = None
    """Names from the pod template's `resourceClaims`, as in a container."""


class Workers(Model):
    count: WorkerCount = 1
    """Pods that train."""
    gpus_per_worker: Annotated[int, Field(ge=0, le=128)] = 0
    """GPUs in each pod. 0 trains on the CPU."""
    ranks_per_worker: Annotated[int, Field(ge=1, le=128)] | None = None
    """Training processes in each pod. Default: `gpusPerWorker`, or 1."""
    min: WorkerCount | None = None
    """The job may run with as few workers as this while no more can be had. Default: `count`."""
    multiple_of: WorkerCount = 1
    """The job runs only at sizes that are a multiple of this."""
    spares: Annotated[int, Field(ge=0, le=256)] = 0
    """Idle pods, imports done, that stand in for a lost worker."""
    resources: Resources = Resources()
    """CPU, memory and devices such as RDMA for each pod, as in a container."""

    rules = (
        Rule(
            "min cannot exceed count",
            "!has(self.min) || self.min <= self.count",
            lambda w: (w.min or 0) <= w.count,
        ),
        Rule(
            "count must be a multiple of multipleOf",
            # The API server also judges the default `{}`, before it fills in the fields.
            "!has(self.multipleOf) || self.multipleOf < 1 || self.count % self.multipleOf == 0",
            lambda w: w.count % w.multiple_of == 0,
        ),
    )

    @property
    def ranks(self) -> int:
        return self.ranks_per_worker or self.gpus_per_worker or 1


class Groups(Model):
    size: WorkerCount
    """Consecutive workers in each group."""
    within: Level
    """Each group sits in one domain of this level."""


class Placement(Model):
    nvlink: Need = "Preferred"
    """Whether the GPUs of one worker must be joined by NVLink."""
    gds: Need = "Preferred"
    """Whether workers need GPUDirect Storage. Required also fails a job whose volume cannot do it."""
    gpu_products: Annotated[list[Text], Field(max_length=64)] = Field(default=[])
    """The GPU models allowed, as in the node label nvidia.com/gpu.product. A job never mixes models."""
    min_gpu_memory: Quantity = None
    """The least memory of one GPU, such as 40Gi."""
    within: Level | None = None
    """The whole job sits in one domain of this level."""
    groups: Groups | None = None
    """Keeps runs of consecutive workers together, for tensor or expert parallelism."""


class InitFrom(Model):
    path: Text
    """A checkpoint's folder, from the volume's root."""
    weights_only: bool = False
    """Take the model alone, and start at step 0."""

    rules = (stays_inside("path"),)


class Checkpoint(Model):
    claim_name: ObjectName
    """A PersistentVolumeClaim that every worker can mount. It cannot change."""
    sub_path: Text | None = None
    """The job's folder on the volume. Default: `<namespace>/<name>`. It cannot change."""
    every_steps: Positive | None = None
    """Save at each multiple of this step. The last step is always saved."""
    every: Duration | None = None
    """Save when this long has passed since the last save. Default: 15m, unless `everySteps` is set."""
    keep_last: Positive = 3
    """How many of the newest checkpoints to keep."""
    keep_every_steps: Positive | None = None
    """Checkpoints at multiples of this step are never pruned."""
    init_from: InitFrom | None = None
    """Where to start while the job has no checkpoint of its own."""
    rewind_to: Count | None = None
    """Go back to the checkpoint of this step, once per new value. Later ones are moved aside."""

    rules = (stays_inside("subPath"), _positive("every"))

    @property
    def every_seconds(self) -> float | None:
        if self.every is None and self.every_steps is not None:
            return None
        return parse_duration(self.every or "15m")


class Recovery(Model):
    max_consecutive_failures: Count = 5
    """Failures in a row that are retried. A new checkpoint, 30m of training or an edit resets the count."""
    fail_on_exit_codes: Annotated[list[Annotated[int, Field(ge=1, le=255)]], Field(max_length=255)] = Field(
        default=[]
    )
    """Exit codes that fail the job at once."""
    start_timeout: Duration = "30m"
    """How long placed pods may take to start, and `train` or a `Run` may stall before its first step."""
    hang_timeout: Duration = "10m"
    """How long ranks may go without progress, from their first step on. 0s turns it off."""
    grace_period: Duration = "5m"
    """How long the checkpoint of a planned stop may take."""
    preload: Annotated[list[Text], Field(max_length=256)] | None = None
    """Modules imported ahead of a restart. Default: torch's slow ones. An empty list imports none."""
    replace_stragglers: bool = False
    """Move a persistently slow worker to another node, at a checkpoint barrier."""

    rules = (_positive("startTimeout"),)


def _is_launcher(command: list[str]) -> bool:
    return bool(re.search(_LAUNCHER, command[0])) or any(word in _LAUNCHER_MODULES for word in command)


class JobSpec(Model):
    image: Text | None = None
    """The workers' image. Default: the chart's trainer image."""
    command: Annotated[list[Argument], Field(min_length=1, max_length=512)] | None = None
    """Your own training program. Set this or `train`."""
    train: Train | None = None
    """The built-in trainer. Set this or `command`."""
    launch: Literal["PerRank", "PerPod"] = "PerRank"
    """PerRank: Drawbar's agent runs `command` once per rank. PerPod: it is the container's command."""
    env: Annotated[list[EnvVar], Field(max_length=512)] = Field(default=[])
    """Environment variables, as in a container."""
    workers: Workers = Workers()
    """How many pods, and what each holds."""
    pod_template: dict[str, Any] | None = None
    """A PodTemplateSpec merged into each pod, lists by name. Drawbar's container is `trainer`."""
    placement: Placement = Placement()
    """Which nodes will do, and how close together."""
    checkpoint: Checkpoint | None = None
    """Where and when to save. Without it nothing is saved."""
    recovery: Recovery = Recovery()
    """What counts as a failure, and how many are retried."""
    priority_class_name: ObjectName | None = None
    """Orders the queue, and lets the job preempt jobs of lower priority."""
    suspend: bool = False
    """Stop at a checkpoint and give the GPUs back."""
    active_deadline_seconds: Positive | None = None
    """Stop at a checkpoint and fail this long after the first start, time suspended aside."""
    ttl_seconds_after_finished: Count | None = None
    """Delete the job this long after it has finished. Its checkpoints stay."""

    rules = (
        Rule(
            "set exactly one of command and train",
            "has(self.command) != has(self.train)",
            lambda s: (s.command is None) != (s.train is None),
        ),
        Rule(
            "command starts a launcher, but Drawbar starts the ranks itself: "
            "give the script alone, as in [python, train.py], or set launch: PerPod",
            "self.launch == 'PerPod' || !has(self.command) || size(self.command) == 0 || "
            f"!(self.command[0].matches('{_LAUNCHER}') || self.command.exists(w, w in {_LAUNCHER_MODULES}))",
            lambda s: s.launch == "PerPod" or not s.command or not _is_launcher(s.command),
        ),
        Rule(
            "train and workers.spares need launch: PerRank",
            "self.launch == 'PerRank' || !has(self.train) && self.workers.spares == 0",
            lambda s: s.launch == "PerRank" or (s.train is None and s.workers.spares == 0),
        ),
        Rule(
            "placement.nvlink and placement.gds can be Required only with workers.gpusPerWorker",
            "self.workers.gpusPerWorker > 0 || !('Required' in [self.placement.nvlink, self.placement.gds])",
            lambda s: s.workers.gpus_per_worker or "Required" not in (s.placement.nvlink, s.placement.gds),
        ),
        Rule(
            "workers.count must be a multiple of placement.groups.size",
            "!has(self.placement.groups) || self.placement.groups.size < 1"
            " || self.workers.count % self.placement.groups.size == 0",
            lambda s: s.placement.groups is None or s.workers.count % s.placement.groups.size == 0,
        ),
        # Stated here and not on the fields, where removing the parent and adding it back would pass.
        Rule(
            "checkpoint.claimName and checkpoint.subPath cannot change: "
            "delete the job to start in another folder",
            "!has(oldSelf.checkpoint) || has(self.checkpoint)"
            " && self.checkpoint.claimName == oldSelf.checkpoint.claimName"
            " && has(self.checkpoint.subPath) == has(oldSelf.checkpoint.subPath)"
            " && (!has(self.checkpoint.subPath) || self.checkpoint.subPath == oldSelf.checkpoint.subPath)",
        ),
        Rule(
            "train.model cannot change: apply it under another name, or delete the job if it has not saved",
            "!has(oldSelf.train) || has(self.train) && self.train.model == oldSelf.train.model",
        ),
    )
