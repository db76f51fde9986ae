"""What the operator is told, and how soon. No I/O and no clock."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

from drawbar.link import RankState
from drawbar_api import wire

# JSON spends up to 12 bytes on a character. With these, the longest report is under MAX_REPORT_BYTES.
_LONGEST = {
    "message": 600,
    "note": 300,
    "save_error": 300,
    "save_blocked": 100,
    "error": 300,
    "activity": 100,
    "reason": 64,
    "io": 16,
}

T = TypeVar("T")


def summarize(states: Sequence[RankState], since_step: float) -> wire.Report:
    """The part of a report that the ranks' own states give."""
    commits = [state.commit for state in states if state.commit]
    return wire.Report(
        uses_run=any(state.run != "absent" for state in states),
        activity=next((state.activity for state in states if state.activity), ""),
        resumed=next((state.resumed for state in states if state.resumed), None),
        progress=_progress([state.progress for state in states if state.progress], since_step),
        commit=max(commits, key=lambda commit: commit.step, default=None),
        save_error=next((state.save_error for state in states if state.save_error), ""),
        save_blocked=next((state.save_blocked for state in states if state.save_blocked), ""),
    )


def _progress(each: Sequence[wire.Progress], since_step: float) -> wire.Progress | None:
    if not each:
        return None
    rates = [one.tokens_per_second for one in each if one.tokens_per_second is not None]
    return dataclasses.replace(
        each[0],
        step=max(one.step for one in each),
        loss=next((one.loss for one in each if one.loss is not None), None),
        validation_loss=next((one.validation_loss for one in each if one.validation_loss is not None), None),
        tokens_per_second=sum(rates) if rates else None,
        compute_seconds=max(
            (one.compute_seconds for one in each if one.compute_seconds is not None), default=None
        ),
        since_step=since_step,
    )


def news(report: wire.Report) -> object:
    """A change in this is sent at once. The rest waits for the next heartbeat."""
    stepped = report.progress is not None and report.progress.step > (
        report.resumed.step if report.resumed else 0
    )
    return (
        (report.attempt, report.state, report.prepared, report.port, report.terminating),
        (report.uses_run, report.resumed, report.barrier, report.failure, stepped, bool(report.save_blocked)),
    )


def encode(report: wire.Report) -> bytes:
    line = wire.encode(_shortened(report))
    if len(line) > wire.MAX_REPORT_BYTES:  # only paths are left, and only a forged one is that long
        line = wire.encode(_shortened(dataclasses.replace(report, commit=None, resumed=None)))
    return line


def _shortened(message: T) -> T:
    changes: dict[str, Any] = {}
    for name, value in vars(message).items():
        if name == "log_tail":
            changes[name] = value[-wire.MAX_LOG_TAIL :]
        elif name in _LONGEST and len(value) > _LONGEST[name]:
            changes[name] = value[: _LONGEST[name] - 1] + "…"
        elif dataclasses.is_dataclass(value):
            changes[name] = _shortened(value)
    return dataclasses.replace(message, **changes)  # type: ignore[type-var]
