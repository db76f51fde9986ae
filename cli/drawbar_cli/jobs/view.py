"""Jobs as `status` shows them. Everything from a job passes through `_text`, and so is never markup."""

from collections.abc import Iterator, Sequence
from typing import get_args

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from drawbar_api.slips import applied_slips
from drawbar_api.spec import Level
from drawbar_api.status import JobStatus
from drawbar_api.units import format_duration, parse_time
from drawbar_cli.jobs.access import Job, Worker
from drawbar_cli.jobs.fitted_table import FittedTable
from drawbar_cli.terminal import printable

_COLOURS = {"Running": "green", "Succeeded": "blue", "Failed": "red", "Suspended": "magenta"}
_BAR = 24
_MOST_WORKERS = 16
_LOG_LINES = 6
_SHARES = {"All": "all", "Some": "some", "None": "none"}

Row = tuple[str, RenderableType]


def _text(content: str, style: str = "") -> Text:
    return Text(printable(content), style)


def _joined(*parts: object) -> Text:
    return _text(", ".join(part for part in parts if isinstance(part, str) and part))


def _phase(status: JobStatus) -> Text:
    return _text(status.phase or "New", _COLOURS.get(status.phase or "", "yellow"))


def _age(time: str, now: float) -> str:
    seconds = max(0.0, now - parse_time(time))
    if seconds >= 48 * 3600:
        return f"{seconds // 86400:.0f}d"
    return format_duration(seconds // 60 * 60 if seconds >= 600 else seconds)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _steps(status: JobStatus) -> str:
    if (progress := status.progress) is None:
        return ""
    return f"{progress.step:,}" + (f"/{progress.total_steps:,}" if progress.total_steps else "")


def listing(jobs: Sequence[Job], with_namespace: bool, now: float) -> RenderableType:
    headings = ["NAME", "PHASE", "WORKERS", "STEP", "LOSS", "SAVED", "AGE", "MESSAGE"]
    return FittedTable(
        ["NAMESPACE"] * with_namespace + headings,
        [_listed(job, now) for job in jobs],
        expendable=["AGE", "LOSS", "WORKERS", "SAVED", "STEP"],
    )


def _listed(job: Job, now: float) -> dict[str, Text]:
    status = job.status
    placed = status.placement.workers if status.placement and not status.finished else 0
    cells = {
        "NAMESPACE": job.namespace,
        "NAME": job.name,
        "WORKERS": f"{placed}/{job.wanted('count', 1)}",
        "STEP": _steps(status),
        "LOSS": (status.progress and status.progress.loss) or "",
        "SAVED": f"{status.checkpoint.step:,}" if status.checkpoint else "",
        "AGE": _age(job.metadata["creationTimestamp"], now),
        "MESSAGE": status.message,
    }
    return {heading: _text(cell) for heading, cell in cells.items()} | {"PHASE": _phase(status)}


def detail(job: Job, workers: Sequence[Worker], now: float, curve: Sequence[str] = ()) -> Group:
    status = job.status
    title = Text.assemble(_text(f"{job.namespace}/{job.name}", "bold"), "  ", _phase(status))
    if status.attempt:
        title.append(f"  attempt {status.attempt}", "dim")
    message = status.message if status.phase else "the operator has not seen it yet"
    grid = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for rows in (_progress(status, curve), _history(status, now), _placement(job, workers)):
        for heading, content in rows:
            grid.add_row(heading, content)
    # The operator's event about them expires within an hour.
    if slips := applied_slips(job.metadata.get("annotations", {})):
        grid.add_row("Dropped", _text(slips, "red"))
    return Group(title, *([_text(message, "yellow")] if message else []), grid)


def _progress(status: JobStatus, curve: Sequence[str]) -> Iterator[Row]:
    if (progress := status.progress) is None:
        return
    steps = _text(_steps(status))
    if progress.total_steps:
        done = min(max(progress.step / progress.total_steps, 0), 1)
        filled = int(done * _BAR)
        bar = Text.assemble(("█" * filled, "green"), ("░" * (_BAR - filled), "dim"))
        steps = Text.assemble(bar, f" {int(done * 100)}%  ", steps)
    yield "Step", steps
    if figures := _joined(
        progress.loss and f"loss {progress.loss}",
        progress.validation_loss and f"validation {progress.validation_loss}",
        progress.tokens_per_second and f"{progress.tokens_per_second:,} tokens/s",
        progress.goodput and f"goodput {progress.goodput}",
    ):
        yield "Training", figures
    if curve:
        yield "Loss", Text("\n".join(curve), "cyan", no_wrap=True)


def _history(status: JobStatus, now: float) -> Iterator[Row]:
    if saved := status.checkpoint:
        when = saved.time and f"{_age(saved.time, now)} ago"
        size = saved.bytes and f"{decimal(saved.bytes)} in {saved.seconds:.1f} s"
        yield "Checkpoint", _joined(saved.path, when, size, saved.io and f"{saved.io} I/O")
    if status.resumed_from:
        yield "Resumed from", _text(status.resumed_from)
    if (last := status.last_interruption) is None:
        return
    restarts = status.restarts
    yield (
        "Restarts",
        _joined(_count(restarts.failures, "failure"), _count(restarts.disruptions, "disruption")),
    )
    recovered = last.recovery_seconds is not None and f"recovered in {last.recovery_seconds:.1f} s"
    cost = status.progress is not None and f"{_count(last.lost_steps, 'step')} lost"
    yield "The latest", _joined(last.reason, f"{_age(last.time, now)} ago", cost, recovered)
    if last.message not in status.message:
        yield "", _text(last.message)
    if last.log_tail and status.phase in ("Recovering", "Failed"):
        for line in last.log_tail.splitlines()[-_LOG_LINES:]:
            yield "", _text(line, "dim")


def _placement(job: Job, workers: Sequence[Worker]) -> Iterator[Row]:
    status, spares, gpus = job.status, job.wanted("spares", 0), job.wanted("gpusPerWorker", 0)
    if placed := status.placement:
        size = f"{placed.workers:,} of {_count(job.wanted('count', 1), 'worker')}"
        links = gpus and f"NVLink on {_SHARES[placed.nvlink]}, GDS on {_SHARES[placed.gds]}"
        yield "Placement", _joined(size, spares and f"{placed.spares} of {_count(spares, 'spare')}", links)
        widest_first = sorted(placed.spans.items(), key=lambda span: _level_order(span[0]))
        yield (
            "",
            _joined(*(_count(count, level.replace("nvlinkD", "NVLink d")) for level, count in widest_first)),
        )
    if workers:
        yield "Workers", _workers(workers, status)
    if status.avoided_nodes:
        avoided = [f"{entry.node} ({entry.reason})" for entry in status.avoided_nodes]
        more = len(avoided) - _MOST_WORKERS
        yield "Avoiding", _joined(*avoided[:_MOST_WORKERS], more > 0 and f"and {more} more")


def _level_order(level: str) -> int:
    """The API server returns a map's keys in alphabetical order."""
    levels = get_args(Level)
    return levels.index(level) if level in levels else len(levels)


def _workers(workers: Sequence[Worker], status: JobStatus) -> RenderableType:
    """Of a large job, those that need attention come first."""
    slow = status.straggler
    notes = {str(slow.worker): f"{slow.slowdown:.1f}× slower"} if slow else {}
    by_need = sorted(workers, key=lambda w: w.label not in notes and w.state in ("Running", "Succeeded"))
    table = Table.grid(Column(justify="right"), padding=(0, 2))
    for worker in sorted(by_need[:_MOST_WORKERS], key=lambda worker: worker.order):
        state = _text(worker.state, _COLOURS.get(worker.state, "yellow"))
        note = _text(notes.get(worker.label, ""), "red")
        table.add_row(_text(worker.label), _text(worker.node or "-"), state, _text(worker.pod, "dim"), note)
    more = len(workers) - _MOST_WORKERS
    return Group(table, Text(f"and {more:,} more")) if more > 0 else table
