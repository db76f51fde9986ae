"""Puts the job's state into words: the conditions, and the message that `kubectl get` shows."""

from typing import Literal

from drawbar_api.status import Condition
from drawbar_api.units import format_time
from drawbar_api.wire import NOT_PRUNED
from drawbar_operator.lifecycle import stragglers
from drawbar_operator.lifecycle.draft import Draft
from drawbar_operator.lifecycle.model import Problem

_MAX_MESSAGE = 1024
_TRAINING = Problem("Training", "")


def printable(text: str) -> str:
    """One line that is safe on a terminal, since much of it comes from users' programs."""
    line = text[: 2 * _MAX_MESSAGE]
    if not line.isprintable():
        line = "".join(c if c.isprintable() else " " for c in line)
    line = " ".join(line.split())
    return line if len(line) <= _MAX_MESSAGE else line[: _MAX_MESSAGE - 1] + "…"


def update(draft: Draft) -> None:
    status = draft.status
    phase, known = status.phase, status.condition("Running")
    why = draft.why or (Problem(known.reason, known.message) if known and phase != "Running" else _TRAINING)
    if phase in ("Queued", "Suspended") or status.placement is None:
        _set(draft, "Placed", False, why)
    else:
        _set(draft, "Placed", True, Problem("Placed", _size(draft, status.placement.workers)))
    _set(draft, "Running", phase == "Running", why)
    for kind in ("Suspended", "Succeeded", "Failed"):
        if phase == kind or status.condition(kind):
            _set(draft, kind, phase == kind, why if phase == kind else Problem(f"Not{kind}", ""))

    straggler = stragglers.describe(status.straggler) if status.straggler else ""
    if straggler or status.condition("Straggler"):
        _set(draft, "Straggler", bool(straggler), Problem("SlowWorker" if straggler else "Even", straggler))
    saves, saving = _update_checkpointing(draft)
    # Saves that only block may do so for the whole job, and must not hide a straggler.
    warning = draft.warning or (straggler if saves and straggler else saving)
    status.message = printable(why.message or (warning if phase == "Running" else ""))

    if last := status.last_interruption:
        last.message = printable(last.message)
        if last.log_tail and not last.log_tail.replace("\n", "").isprintable():
            last.log_tail = "".join(c if c.isprintable() or c == "\n" else " " for c in last.log_tail)
    draft.events = [type(e)(e.reason, printable(e.message), e.warning) for e in draft.events]


def _size(draft: Draft, workers: int) -> str:
    return f"{workers} of {draft.spec.workers.count} workers"


def _update_checkpointing(draft: Draft) -> tuple[bool, str]:
    """Returns whether saves work, and a warning if there is one."""
    known = draft.status.condition("Checkpointing")
    reports = [report for report in map(draft.report_of, draft.members()) if report]
    if draft.spec.checkpoint is None:
        state = Problem("NotConfigured", "nothing is saved: the job has no spec.checkpoint")
    elif error := next((report.save_error for report in reports if report.save_error), None):
        state = Problem(
            "SaveFailed", error if error.startswith(NOT_PRUNED) else f"the last save failed: {error}"
        )
    elif known and known.reason == "SaveFailed" and not any(report.commit for report in reports):
        state = Problem(known.reason, known.message)
    elif cause := next((report.save_blocked for report in reports if report.save_blocked), None):
        state = Problem("SavesBlock", f"training waits for saves: {cause}")
    else:
        state = Problem("Configured", "")
    if state.reason in ("SaveFailed", "SavesBlock") and (known is None or known.reason != state.reason):
        draft.note(state.reason, state.message, warning=True)
    saves = state.reason in ("Configured", "SavesBlock")
    _set(draft, "Checkpointing", saves, state)
    return saves, state.message


def _set(draft: Draft, kind: str, holds: bool, why: Problem) -> None:
    known, generation = draft.status.condition(kind), draft.job.metadata.generation
    status: Literal["True", "False"] = "True" if holds else "False"
    message = printable(why.message)
    same = known if known and known.status == status else None
    if same and (same.reason, same.message, same.observed_generation) == (why.reason, message, generation):
        return
    condition = Condition(
        type=kind,
        status=status,
        reason=why.reason,
        message=message,
        last_transition_time=same.last_transition_time if same else format_time(draft.now),
        observed_generation=generation,
    )
    if known is None:
        draft.status.conditions.append(condition)
    else:
        draft.status.conditions[draft.status.conditions.index(known)] = condition
