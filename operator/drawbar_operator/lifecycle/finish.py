"""The deadline, and what is left to do for a job that has finished."""

from drawbar_api.units import format_duration, parse_time
from drawbar_operator.lifecycle import requests
from drawbar_operator.lifecycle.draft import Draft
from drawbar_operator.lifecycle.goodput import active_seconds
from drawbar_operator.lifecycle.model import DeleteJob, Problem

# Agents are told to exit, which keeps their pods' logs. What still runs after this is deleted.
_EXIT_SECONDS = 15


def passed_deadline(draft: Draft) -> Problem | None:
    limit = draft.spec.active_deadline_seconds
    if limit is None or active_seconds(draft.status, draft.now) < limit:
        return None
    return Problem("DeadlineExceeded", f"it has been active for {format_duration(limit)}, its deadline")


def wind_down(draft: Draft) -> None:
    requests.answer_at_rest(draft)
    overdue = draft.now - max(draft.control.phase_since, draft.world.listening_since) > _EXIT_SECONDS
    for pod in draft.pods.values():
        will_exit = pod.exit is not None or (draft.has_agents and pod.started)
        if not pod.finished and (overdue or not will_exit):
            draft.retire(pod)
    ttl, finished = draft.spec.ttl_seconds_after_finished, draft.status.completion_time
    if ttl is not None and finished and draft.now >= parse_time(finished) + ttl:
        draft.actions.append(DeleteJob())
