"""From no attempt to the next, by the cheapest step that can work.

Pods that are still good are kept, with their warm processes. The missing ones are placed beside
them, and only if that cannot be done is the gang released and placed again.
"""

from drawbar_api.units import format_time
from drawbar_operator.lifecycle import attempt, casualties, finish, gang, requests
from drawbar_operator.lifecycle.draft import Draft
from drawbar_operator.lifecycle.model import Offer, Pod, Problem
from drawbar_operator.placement import Grant, Preempted, Wait


def work_towards_an_attempt(draft: Draft) -> None:
    if draft.status.phase is None:
        draft.enter("Queued", gang.AWAITING_PLACEMENT)
    if deadline := finish.passed_deadline(draft):
        draft.fail(deadline.reason, deadline.message)
        return
    if draft.spec.suspend:
        _release(draft)
        draft.control.interrupted_at = None
        draft.enter("Suspended", Problem("Suspended", "suspended by spec.suspend"))
        requests.answer_at_rest(draft)
        return
    if draft.status.phase == "Suspended":
        draft.enter("Queued", gang.AWAITING_PLACEMENT)
    if failure := casualties.clear_away(draft, draft.held()):
        attempt.interrupt(draft, failure)
    if draft.status.finished:
        return

    workers = gang.lineup(draft)
    if not draft.has_agents and not gang.is_whole(workers, _placed(draft)):
        # Each PerPod pod is told at birth who its peers are.
        draft.retire(*workers.values())
        workers = {}
    workers = {index: pod for index, pod in workers.items() if pod.node != draft.control.suspect}
    sized = draft.control.sized_for == draft.revision
    whole = sized and gang.is_whole(workers, _placed(draft))
    blocker = draft.world.blocker
    if blocker and blocker.fatal:
        draft.fail(blocker.reason, blocker.message)
    elif blocker and not whole:
        _queue(draft, blocker)
    elif draft.now < draft.control.not_before and not workers:
        _back_off(draft)
    else:
        offer = gang.ask(draft, workers, may_grow=not whole)
        if not (offer and _take(draft, offer, workers, whole)) and whole:
            _start_when_ready(draft, [workers[index] for index in range(len(workers))])


def _placed(draft: Draft) -> int:
    return draft.status.placement.workers if draft.status.placement else 0


def _take(draft: Draft, offer: Offer, workers: dict[int, Pod], whole: bool) -> bool:
    """Whether the offer changes anything."""
    match offer.outcome:
        case Preempted() as preempted:
            gang.give_way(draft, preempted)
            draft.need = None
        case Grant() as grant if draft.world.blocker is None:
            gang.accept(draft, offer, grant)
        case Wait() if draft.control.suspect:
            draft.control.suspect = draft.need = None  # there is nowhere else to try
        case Wait(soon=True) as wait if not whole:
            recovering = draft.control.interrupted_at is not None and workers
            draft.enter("Recovering" if recovering else "Queued", Problem(wait.reason, wait.message))
            if not workers:
                draft.status.placement = None
        case Wait() as wait if not whole:
            if draft.held():
                draft.need = None
            _queue(draft, Problem(wait.reason, wait.message))
        case None if not whole and gang.is_whole(workers, len(workers)):
            gang.record_size(draft, offer)
        case _:
            return False
    return True


def _release(draft: Draft) -> None:
    draft.retire(*draft.held())
    draft.status.placement = None


def _queue(draft: Draft, why: Problem) -> None:
    """A gang that cannot complete does not hold on to GPUs."""
    _release(draft)
    known = draft.status.condition("Placed")
    if known is None or known.reason != why.reason:
        draft.note(why.reason, f"Queued: {why.message}", warning=True)
    draft.enter("Queued", why)


def _back_off(draft: Draft) -> None:
    last = draft.status.last_interruption
    cause = f" after: {last.message}" if last else ""
    draft.enter(
        "Recovering", Problem("BackOff", f"retrying at {format_time(draft.control.not_before)}{cause}")
    )


def _start_when_ready(draft: Draft, workers: list[Pod]) -> None:
    if draft.status.phase == "Queued":
        nodes = list(dict.fromkeys(pod.node for pod in workers))
        shown = ", ".join(nodes[:8]) + (f" and {len(nodes) - 8} more" if len(nodes) > 8 else "")
        draft.note("Placed", f"Placed {len(workers)} worker(s) on {shown}")
    gang.lift_gates(draft)
    # PerPod containers start by themselves, so their attempt is on record before a gate is lifted.
    if draft.has_agents and (unready := casualties.unready(draft, workers)):
        draft.enter(draft.phase_before_running, casualties.waiting_for(unready, len(workers)))
    elif draft.has_agents and draft.now < draft.control.not_before:
        _back_off(draft)
    else:
        attempt.start(draft, workers)
        draft.need = None
