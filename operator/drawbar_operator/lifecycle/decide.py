"""One pass over one job."""

from drawbar_api.slips import applied_slips
from drawbar_operator.lifecycle import attempt, conditions, finish, gang, goodput, nodes, progress, startup
from drawbar_operator.lifecycle.directives import directives
from drawbar_operator.lifecycle.draft import Draft
from drawbar_operator.lifecycle.model import Decision, Delete, Problem, World

# An idle agent leaves at once; this is for sidecars.
_IDLE_GRACE = 30
# PerPod ranks are still running when their attempt has ended, with nothing left to save.
_STRANDED_GRACE = 1
_NOT_RUN_AGAIN = "an edit does not run a job that has succeeded: to train on, delete it and apply it again"


def decide(world: World) -> Decision:
    if world.job.metadata.deletion_timestamp:
        # The garbage collector deletes the pods, and their agents stop at a barrier by themselves.
        return Decision(world.job.status)
    draft = Draft(world)
    _notice_edit(draft)
    nodes.forget_expired(draft)
    progress.observe(draft)
    if draft.control.active:
        attempt.watch(draft, draft.control.active)
    if draft.control.active:
        gang.tend_while_running(draft, draft.control.active)
    elif not draft.status.finished:
        startup.work_towards_an_attempt(draft)
    if draft.status.finished:
        finish.wind_down(draft)
    else:
        _retire_remains(draft)
    goodput.update(draft)
    conditions.update(draft)
    _delete_retired(draft)
    return Decision(draft.status, draft.actions, draft.events, directives(draft), draft.need)


def _notice_edit(draft: Draft) -> None:
    status, control = draft.status, draft.control
    if status.observed_generation == draft.job.metadata.generation:
        return
    status.observed_generation = draft.job.metadata.generation
    if status.phase == "Succeeded":
        if control.sized_for != draft.revision:  # not for an edit of ttlSecondsAfterFinished, say
            draft.why = Problem("Completed", _NOT_RUN_AGAIN)
            draft.note("AlreadySucceeded", _NOT_RUN_AGAIN)
        return
    if slips := applied_slips(draft.job.metadata.annotations):
        draft.note("SettingsDropped", f"kubectl apply left out part of the manifest: {slips}", warning=True)
    control.consecutive_failures, control.not_before, control.edited_at = 0, 0, draft.now
    control.failed_on, control.suspect = [], None
    if status.phase == "Failed":
        status.completion_time = status.placement = control.interrupted_at = None
        draft.retire(*draft.pods.values())
        draft.enter("Queued", gang.AWAITING_PLACEMENT)
        draft.note("Revived", "The job was edited, and starts again")


def _retire_remains(draft: Draft) -> None:
    """The kubelet does not delete a pod that it evicts, nor one whose agent was signalled."""
    members = draft.control.active.members if draft.control.active else ()
    draft.retire(*(pod for pod in draft.pods.values() if pod.exit and pod.leaving and pod.id not in members))


def _delete_retired(draft: Draft) -> None:
    pending = [draft.pods[id] for id in sorted(draft.retired) if not draft.pods[id].deleting]
    draft.control.retired = [pod.id for pod in pending]
    draft.actions += [Delete(pod.name, _IDLE_GRACE if pod.report else _STRANDED_GRACE) for pod in pending]
