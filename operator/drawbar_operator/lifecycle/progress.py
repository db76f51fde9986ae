"""Copies what the agents report into status: the restore, steps and commits."""

from drawbar_api import wire
from drawbar_api.status import CheckpointStatus, Progress
from drawbar_api.units import format_time
from drawbar_operator.lifecycle import failures
from drawbar_operator.lifecycle.draft import Draft
from drawbar_operator.revisions import digest


def observe(draft: Draft) -> None:
    """Also after an attempt has ended, when its last reports may still be arriving."""
    pods = sorted(draft.pods.values(), key=lambda pod: pod.index or 0)
    reports = [report for pod in pods if (report := draft.report_of(pod))]
    resumed = next((report.resumed for report in reports if report.resumed), None)
    active = draft.control.active
    if resumed and active and not active.resumed:
        active.resumed = True
        if active.revision == draft.revision:
            draft.control.stepping_command = digest(draft.spec.command)
        _observe_restore(draft, resumed)
    if commits := [report.commit for report in reports if report.commit]:
        _observe_commit(draft, max(commits, key=lambda commit: commit.step))
    if steps := [report.progress for report in reports if report.progress]:
        _observe_steps(draft, steps, resumed.step if resumed else 0)
    if active is None:
        count_lost_steps(draft)


def count_lost_steps(draft: Draft) -> None:
    """An estimate, until the next attempt says what it restored."""
    status = draft.status
    if status.last_interruption and status.progress and status.phase != "Succeeded":
        saved = status.checkpoint.step if status.checkpoint else 0
        status.last_interruption.step = status.progress.step
        status.last_interruption.lost_steps = max(0, status.progress.step - saved)


def _observe_restore(draft: Draft, resumed: wire.Resumed) -> None:
    status = draft.status
    status.resumed_from = resumed.path
    status.progress = status.progress or Progress()
    status.progress.step = resumed.step
    if status.last_interruption:
        status.last_interruption.lost_steps = max(0, status.last_interruption.step - resumed.step)
    # The folder has the last word: a commit may have gone unreported, or been set aside as damaged.
    if not (resumed.path or "").startswith(f"{draft.job.folder}/"):
        status.checkpoint = None
    elif resumed.path and (status.checkpoint is None or status.checkpoint.path != resumed.path):
        request = status.checkpoint.request if status.checkpoint else None
        status.checkpoint = CheckpointStatus(step=resumed.step, path=resumed.path, request=request)
    if resumed.path:
        draft.note("Resumed", f"Attempt {status.attempt} resumed from {resumed.path}")
    if resumed.note:
        draft.note("RestoreNotice", resumed.note, warning=True)


def _observe_commit(draft: Draft, commit: wire.Commit) -> None:
    known = draft.status.checkpoint
    if known and known.step >= commit.step:
        return
    draft.status.checkpoint = CheckpointStatus(
        step=commit.step,
        path=commit.path,
        time=format_time(min(max(commit.time, 0), draft.now)),
        bytes=commit.bytes,
        seconds=round(commit.seconds, 3),
        io=commit.io or None,
        request=known.request if known else None,
    )
    if not draft.status.finished and draft.control.active:
        failures.forgive(draft)


def _observe_steps(draft: Draft, steps: list[wire.Progress], first_step: int) -> None:
    status, control = draft.status, draft.control
    shown = status.progress = status.progress or Progress()
    latest = max(steps, key=lambda progress: progress.step)
    if latest.step < shown.step:
        return  # only some agents are back after a restart of the operator
    shown.step = latest.step
    # Ranks that have only just restored have not yet said where they are heading.
    if latest.total_steps is not None or latest.step > first_step:
        shown.total_steps = latest.total_steps
    shown.loss = _first_number([progress.loss for progress in steps]) or shown.loss
    shown.validation_loss = _first_number([p.validation_loss for p in steps]) or shown.validation_loss
    control.kept_seconds = latest.kept_seconds
    if control.active is None:
        return
    rates = [progress.tokens_per_second for progress in steps if progress.tokens_per_second is not None]
    shown.tokens_per_second = round(sum(rates)) if rates and 0 <= sum(rates) < 2**53 else None
    control.saving_seconds = max(progress.saving_seconds for progress in steps)
    if latest.step > first_step and control.interrupted_at is not None and status.last_interruption:
        status.last_interruption.recovery_seconds = round(max(0.0, draft.now - control.interrupted_at), 2)
        control.interrupted_at = None


def _first_number(values: list[float | None]) -> str | None:
    return next((f"{value:.5g}" for value in values if value is not None), None)
