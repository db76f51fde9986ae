"""Where the time since the first start went."""

from drawbar_api.status import JobStatus
from drawbar_operator.lifecycle.draft import Draft


def _by_phase(status: JobStatus, now: float) -> dict[str, float]:
    seconds = dict(status.control.seconds)
    if status.phase and status.start_time and not status.finished:
        seconds[status.phase] = seconds.get(status.phase, 0) + max(0.0, now - status.control.phase_since)
    return seconds


def active_seconds(status: JobStatus, now: float) -> float:
    return sum(time for phase, time in _by_phase(status, now).items() if phase not in ("Suspended", "Failed"))


def time_spent(status: JobStatus, now: float) -> dict[str, float]:
    """Seconds by use. They add up to the time since the first start.

    `lost` is the running time that left nothing behind: steps made again, hangs, waits for a dead peer.
    """
    phases, control = _by_phase(status, now), status.control
    running = phases.get("Running", 0)
    kept = min(max(control.kept_seconds, 0), running)
    saving = min(max(control.earlier_saving_seconds + control.saving_seconds, 0), running - kept)
    return {
        "kept": kept,
        "saving": saving,
        "lost": running - kept - saving,
        "starting": phases.get("Starting", 0),
        "recovering": phases.get("Recovering", 0),
        "queued": phases.get("Queued", 0),
        "stopped": phases.get("Suspended", 0) + phases.get("Failed", 0),
    }


def update(draft: Draft) -> None:
    """A job at rest keeps its last figure, so that it causes no writes."""
    at_rest = draft.status.phase in ("Queued", "Suspended") and draft.status.phase == draft.job.status.phase
    if draft.status.progress is None or at_rest:
        return
    spent = time_spent(draft.status, draft.now)
    if total := sum(spent.values()):
        draft.status.progress.goodput = f"{spent['kept'] / total:.3f}"
