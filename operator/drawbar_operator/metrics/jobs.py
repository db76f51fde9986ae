"""Each job's metrics, read from its live status at every scrape, so that they go when it does.

Prometheus gives every target the labels `job`, `namespace` and often `node`, and renames a metric's
own labels that collide with them. Hence `job_namespace`, `job_name` and `node_name`.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import get_args

from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from drawbar_api.job import TrainingJob
from drawbar_api.status import JobStatus, Phase
from drawbar_api.units import parse_time
from drawbar_operator.lifecycle import time_spent

PREFIX = "drawbar_job_"
# A name that ends in `_total` is a counter, and the rest are gauges.
HELP = {
    "phase": "1 for the phase that the job is in, and 0 for the others.",
    "phase_start_timestamp_seconds": "When the job entered its phase.",
    "queued_seconds_total": "Time spent waiting for room, also before the first start.",
    "attempt": "Rises from 1 at every start of the ranks.",
    "step": "Steps completed. It falls back when a job resumes from an older checkpoint.",
    "target_step": "The step at which the job ends, where known.",
    "loss": "The latest training loss.",
    "validation_loss": "The latest validation loss.",
    "tokens_per_second": "Over all ranks, while they run.",
    "goodput_ratio": "The share of the time since the first start that went into steps that were kept.",
    "time_spent_seconds": "The time since the first start, by use. Kept time can turn into lost time.",
    "restarts_total": "Attempts that were interrupted, by reason.",
    "failures_total": "Interruptions that were the job's own fault.",
    "disruptions_total": "Planned stops, lost pods and lost nodes.",
    "last_recovery_duration_seconds": "From the latest interruption to the next step.",
    "last_lost_steps": "Steps that the latest interruption cost.",
    "checkpoint_step": "The step of the newest committed checkpoint.",
    "checkpoint_timestamp_seconds": "When it was committed.",
    "checkpoint_size_bytes": "Its size.",
    "checkpoint_duration_seconds": "How long it took to write.",
    "checkpoint_info": "1, with the I/O path that its bytes took.",
    "checkpoint_failing": "1 while the latest save has failed. Absent for a job that saves nothing.",
    "workers": "Workers placed.",
    "desired_workers": "Workers asked for.",
    "spares": "Spares placed.",
    "desired_spares": "Spares asked for.",
    "gpus": "GPUs held, by workers and spares.",
    "desired_gpus": "GPUs asked for, for workers and spares.",
    "domains": "Domains that the workers span, by level.",
    "placement_info": "1, with which of the workers have NVLink and GPUDirect Storage.",
    "avoided_nodes": "Nodes that the job keeps away from, by reason.",
    "straggler_slowdown_ratio": "A slow worker's compute time per step over its peers'. Absent with none.",
}

Reading = tuple[str, float | None, dict[str, str]]


class JobCollector(Collector):
    def __init__(
        self, jobs: Callable[[], Iterable[TrainingJob]], clock: Callable[[], float] = time.time
    ) -> None:
        self._jobs, self._clock = jobs, clock

    def collect(self) -> Iterable[Metric]:
        families = {name: _family(name, description) for name, description in HELP.items()}
        now = self._clock()
        # A job can be recreated under its name before its predecessor is seen to go.
        for (namespace, name), job in {
            (j.metadata.namespace, j.metadata.name): j for j in self._jobs()
        }.items():
            identity = {"job_namespace": namespace, "job_name": name}
            for metric, value, labels in _readings(job, now):
                if value is not None:
                    families[metric].samples.append(Sample(PREFIX + metric, identity | labels, value))
        return families.values()


def _family(name: str, description: str) -> Metric:
    kind = "counter" if name.endswith("_total") else "gauge"
    return Metric(PREFIX + name.removesuffix("_total"), description, kind)


def _readings(job: TrainingJob, now: float) -> Iterator[Reading]:
    yield from _state(job.status, now)
    yield from _progress(job.status, now)
    yield from _interruptions(job.status)
    yield from _checkpoint(job)
    yield from _placement(job)


def _state(status: JobStatus, now: float) -> Iterator[Reading]:
    for phase in get_args(Phase):
        yield "phase", phase == (status.phase or "Queued"), {"phase": phase}
    since = status.control.phase_since
    yield "phase_start_timestamp_seconds", since or None, {}
    waiting = max(0.0, now - since) if status.phase == "Queued" and since else 0
    yield "queued_seconds_total", status.control.queued_seconds + waiting, {}
    yield "attempt", status.attempt, {}


def _progress(status: JobStatus, now: float) -> Iterator[Reading]:
    # Without reported steps nothing tells kept time from lost time.
    if (progress := status.progress) is None:
        return
    yield "step", progress.step, {}
    yield "target_step", progress.total_steps, {}
    yield "loss", _number(progress.loss), {}
    yield "validation_loss", _number(progress.validation_loss), {}
    yield "tokens_per_second", progress.tokens_per_second, {}
    spent = time_spent(status, now)
    if total := sum(spent.values()):
        yield "goodput_ratio", spent["kept"] / total, {}
    for use, seconds in spent.items():
        yield "time_spent_seconds", seconds, {"use": use}


def _interruptions(status: JobStatus) -> Iterator[Reading]:
    yield "failures_total", status.restarts.failures, {}
    yield "disruptions_total", status.restarts.disruptions, {}
    for reason, count in status.restarts.reasons.items():
        yield "restarts_total", count, {"reason": reason}
    if last := status.last_interruption:
        yield "last_recovery_duration_seconds", last.recovery_seconds, {}
        yield "last_lost_steps", last.lost_steps, {}


def _checkpoint(job: TrainingJob) -> Iterator[Reading]:
    if job.spec.checkpoint:
        saving = job.status.condition("Checkpointing")
        yield "checkpoint_failing", saving is not None and saving.reason == "SaveFailed", {}
    if (checkpoint := job.status.checkpoint) is None:
        return
    yield "checkpoint_step", checkpoint.step, {}
    # Of one that was found on the volume, only the step is known.
    if checkpoint.time:
        yield "checkpoint_timestamp_seconds", parse_time(checkpoint.time), {}
        yield "checkpoint_size_bytes", checkpoint.bytes, {}
        yield "checkpoint_duration_seconds", checkpoint.seconds, {}
    if checkpoint.io:
        yield "checkpoint_info", 1, {"io": checkpoint.io}


def _placement(job: TrainingJob) -> Iterator[Reading]:
    status, wanted = job.status, job.spec.workers
    # A finished job keeps its placement as a record, and holds nothing.
    placed = None if status.finished else status.placement
    workers, spares = (placed.workers, placed.spares) if placed else (0, 0)
    yield "workers", workers, {}
    yield "desired_workers", wanted.count, {}
    yield "spares", spares, {}
    yield "desired_spares", wanted.spares, {}
    yield "gpus", (workers + spares) * wanted.gpus_per_worker, {}
    yield "desired_gpus", (wanted.count + wanted.spares) * wanted.gpus_per_worker, {}
    if placed:
        yield "placement_info", 1, {"nvlink": placed.nvlink, "gds": placed.gds}
        for level, domains in placed.spans.items():
            yield "domains", domains, {"level": level}
    for reason, count in Counter(entry.reason for entry in status.avoided_nodes).items():
        yield "avoided_nodes", count, {"reason": reason}
    if slow := status.straggler:
        yield "straggler_slowdown_ratio", slow.slowdown, {"worker": str(slow.worker), "node_name": slow.node}


def _number(text: str | None) -> float | None:
    """One status that was edited by hand must not fail the scrape of every job."""
    with contextlib.suppress(ValueError):
        return float(text or "")
    return None
