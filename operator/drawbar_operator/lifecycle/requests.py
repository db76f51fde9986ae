"""The checkpoint-request annotation: one barrier for each new value."""

from drawbar_api import wire
from drawbar_api.names import CHECKPOINT_REQUEST_ANNOTATION
from drawbar_api.status import ActiveAttempt
from drawbar_operator.lifecycle.draft import Draft
from drawbar_operator.revisions import digest

_MAX_LENGTH = 253


def _unanswered(draft: Draft) -> str | None:
    value = draft.job.metadata.annotations.get(CHECKPOINT_REQUEST_ANNOTATION, "")[:_MAX_LENGTH]
    return value if value and value != draft.control.answered_request else None


def barrier(draft: Draft, request: str) -> wire.Barrier:
    """The id stays the same until it is answered, so that asking again cannot save twice."""
    serial = f"{draft.control.requests}-{digest(request)}"
    return wire.Barrier(f"{draft.job.metadata.uid[:8]}-request-{serial}", stop=False)


def ask_if_due(draft: Draft, active: ActiveAttempt) -> None:
    request = _unanswered(draft)
    if request is None or active.request is not None or not active.running:
        return
    if draft.spec.checkpoint is None:
        _answer(draft, request, "the job has no spec.checkpoint")
    elif not draft.has_agents:
        _answer(draft, request, "with launch: PerPod there is no agent to ask")
    else:
        active.request = request


def collect_answer(draft: Draft, active: ActiveAttempt) -> None:
    if active.request is None:
        return
    wanted = barrier(draft, active.request).id
    for report in filter(None, map(draft.report_of, draft.members())):
        if report.barrier and report.barrier.id == wanted:
            _answer(draft, active.request, report.barrier.error)
            active.request = None
            return


def answer_at_rest(draft: Draft) -> None:
    """For a job that is not about to train, whose newest checkpoint is all its state."""
    if request := _unanswered(draft):
        _answer(draft, request, _why_not_its_newest(draft))


def _why_not_its_newest(draft: Draft) -> str:
    status = draft.status
    if status.phase != draft.job.status.phase:  # it was asked while it could still have saved
        stopped_as_planned = draft.why is not None and draft.why.reason == "DeadlineExceeded"
        if status.phase == "Failed" and not stopped_as_planned:
            return "the job failed before it could save"
        if status.checkpoint and status.progress and status.progress.step > status.checkpoint.step:
            return f"the job stopped at step {status.progress.step} without saving it"
    return "" if status.checkpoint else "the job has reported none, and is not training"


def _answer(draft: Draft, request: str, error: str) -> None:
    draft.control.answered_request = request
    draft.control.requests += 1
    checkpoint = draft.status.checkpoint
    if error or checkpoint is None:
        message = f"No checkpoint for request {request!r}: {error or 'none was reported'}"
        draft.note("CheckpointRefused", message, warning=True)
    else:
        checkpoint.request = request
        draft.note("Checkpointed", f"Request {request!r} is checkpoint {checkpoint.path}")
