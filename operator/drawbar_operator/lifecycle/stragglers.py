"""Names a worker that holds the others up.

Every rank's step takes as long as the slowest one's, so the comparison is of the time that each
computes, as opposed to waits.
"""

import statistics

from drawbar_api.status import ActiveAttempt, SlowWorker, Straggler
from drawbar_operator.lifecycle import nodes, stops
from drawbar_operator.lifecycle.causes import Cause
from drawbar_operator.lifecycle.draft import Draft

_SLOWDOWN = 1.3
# Of a step. Below it, the difference is hidden behind communication.
_LEAST_DELAY = 0.15
_LEAST_STEPS = 10
_MAX_SLOWDOWN = 1000.0


def slowest(compute_seconds: list[float], step_seconds: float) -> tuple[int, float] | None:
    """The worker that stands out, and by what factor."""
    if len(compute_seconds) < 2:
        return None
    worst = max(compute_seconds)
    index = compute_seconds.index(worst)
    usual = statistics.median(compute_seconds[:index] + compute_seconds[index + 1 :])
    if worst <= _SLOWDOWN * usual or worst - usual <= _LEAST_DELAY * step_seconds:
        return None
    return index, min(worst / usual, _MAX_SLOWDOWN) if usual > 0 else _MAX_SLOWDOWN


def watch(draft: Draft, active: ActiveAttempt) -> None:
    pods = [pod for pod in draft.members() if pod]
    steps = [report.progress for report in map(draft.report_of, pods) if report and report.progress]
    times = [progress.compute_seconds for progress in steps if progress.compute_seconds is not None]
    if len(times) < len(active.members):
        return
    found = slowest(times, steps[0].step_seconds)
    if found is None:
        active.slow = draft.status.straggler = None
        return
    (index, slowdown), step = found, steps[0].step
    if active.slow is None or active.slow.worker != index:
        active.slow = SlowWorker(worker=index, since=draft.now, since_step=step)
        draft.status.straggler = None
    lasting = draft.now - active.slow.since >= draft.world.timings.straggler_after
    if not lasting or step - active.slow.since_step < _LEAST_STEPS:
        return
    node, known = pods[index].node, draft.status.straggler
    if known is None:
        known = draft.status.straggler = Straggler(worker=index, node=node, slowdown=round(slowdown, 2))
        draft.note("Straggler", describe(known), warning=True)
    # A worker that is slow wherever it runs must not be chased around the cluster.
    rested = draft.now - draft.control.moved_at > nodes.BLAMED_SECONDS
    if draft.spec.recovery.replace_stragglers and draft.spec.checkpoint and rested:
        draft.control.moved_at, draft.control.suspect, draft.control.failed_on = draft.now, node, []
        stops.begin(draft, active, Cause("Straggler", describe(known), worker=index, node=node))


def describe(straggler: Straggler) -> str:
    return (
        f"worker {straggler.worker} on {straggler.node} computes {straggler.slowdown:.1f} times "
        "as long per step as the others"
    )
