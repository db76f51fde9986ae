"""The failure budget, and the pause before trying again."""

from drawbar_api import wire
from drawbar_api.status import ActiveAttempt
from drawbar_operator.lifecycle import nodes
from drawbar_operator.lifecycle.causes import Cause
from drawbar_operator.lifecycle.draft import Draft

_HEALTHY_SECONDS = 30 * 60
_LONGEST_BACKOFF = 60


def backoff(failures_in_a_row: int) -> float:
    """None after a lone failure: at scale those are routine, and every GPU is waiting."""
    return 0 if failures_in_a_row < 2 else min(2 ** min(failures_in_a_row - 2, 30), _LONGEST_BACKOFF)


def spend_budget(draft: Draft, cause: Cause) -> None:
    control, recovery = draft.control, draft.spec.recovery
    control.consecutive_failures += 1
    if cause.fatal:
        draft.fail(cause.reason, cause.message)
    elif cause.exit_code in recovery.fail_on_exit_codes:
        draft.fail("FatalExitCode", f"{cause.message}, and {cause.exit_code} is in failOnExitCodes")
    elif control.consecutive_failures > recovery.max_consecutive_failures:
        count = control.consecutive_failures
        draft.fail("TooManyFailures", f"{count} failure(s) in a row; the last: {cause.message}")
    else:
        control.not_before = draft.now + backoff(control.consecutive_failures)
        nodes.note_failure(draft, cause.node)


def forgive(draft: Draft) -> None:
    draft.control.consecutive_failures = 0
    nodes.note_health(draft)


def forgive_after_long_run(draft: Draft, active: ActiveAttempt) -> None:
    """Time spent hung is not health, or a long timeout would restart a broken job for ever."""
    if not active.running or draft.now - active.since <= _HEALTHY_SECONDS:
        return
    reports = [report for report in map(draft.report_of, draft.members()) if report]
    counts_steps = draft.has_agents and (draft.status.progress or any(report.uses_run for report in reports))
    if not counts_steps or any(_last_step(draft, r) - active.since > _HEALTHY_SECONDS for r in reports):
        forgive(draft)


def _last_step(draft: Draft, report: wire.Report) -> float:
    if report.progress is None or report.progress.step <= (report.resumed.step if report.resumed else 0):
        return 0
    return draft.now - report.progress.since_step
