"""Retires pods that have no ranks yet, and will never be fit for any."""

from drawbar_api.units import format_duration, parse_duration
from drawbar_operator.lifecycle import nodes
from drawbar_operator.lifecycle.causes import Cause, failure_cause, failure_of, where
from drawbar_operator.lifecycle.draft import Draft
from drawbar_operator.lifecycle.model import Pod, Problem
from drawbar_operator.lifecycle.silence import dead_idlers, unreachable
from drawbar_operator.orders import program

# The scheduler's view of a pod that has just left may lag behind ours.
_UNSCHEDULABLE_SECONDS = 5


def unready(draft: Draft, pods: list[Pod]) -> list[Pod]:
    """Those that could not start ranks at once."""
    if not (pods and draft.has_agents):
        return [pod for pod in pods if not pod.started]
    revision = program(draft.spec).revision
    return [p for p in pods if not (p.connected and p.ip and p.report and p.report.prepared == revision)]


def clear_away(draft: Draft, pods: list[Pod]) -> Cause | None:
    """Returns a failure of the job's own, if that is what became of one of its workers."""
    if not pods:
        return None
    draft.retire(*(pod for pod in pods if draft.fault_of(pod) or pod.revision != draft.pod_revision))
    for pod in dead_idlers(draft, pods):
        draft.retire(pod)
        nodes.avoid_lost(draft, pod.node)
    for pod in unreachable(draft, [pod for pod in pods if pod.id not in draft.retired]):
        draft.note("Unreachable", f"{_why_unready(pod)}, though others have; it is replaced", warning=True)
        draft.retire(pod)
        nodes.avoid(draft, pod.node, "Unreachable", nodes.REJECTING_SECONDS)
    crashed = []
    for pod in pods:
        if pod.id in draft.retired:
            continue
        if pod.exit and pod.exit.rejected:
            crowded = pod.exit.reason.startswith("OutOf")
            _turned_away(draft, pod, f"{pod.exit.reason}: {pod.exit.message}", crowded)
        elif pod.exit and pod.exit.vanished:
            draft.retire(pod)
        elif pod.exit and (draft.has_agents or not pod.started):
            crashed.append(pod)
        elif _is_unschedulable(draft, pod) and pod.waiting:
            _turned_away(draft, pod, pod.waiting.message, crowded=True)
    return _crash(draft, crashed) or _time_out(draft, [pod for pod in pods if pod.id not in draft.retired])


def _is_unschedulable(draft: Draft, pod: Pod) -> bool:
    refused = pod.waiting is not None and pod.waiting.reason == "Unschedulable"
    return refused and draft.now - pod.created > _UNSCHEDULABLE_SECONDS


def _turned_away(draft: Draft, pod: Pod, message: str, crowded: bool) -> None:
    reason = "Unschedulable" if crowded else "PodRejected"
    draft.note(reason, f"{pod.node} did not take {pod.name}: {message}", warning=True)
    nodes.avoid(draft, pod.node, reason, nodes.CROWDED_SECONDS if crowded else nodes.REJECTING_SECONDS)
    draft.retire(pod)
    if pod.index is not None and draft.control.active is None and draft.control.interrupted_at is None:
        # A new gang has no warm processes to lose, and may be better placed as a whole.
        draft.retire(*draft.held())


def _is_extra(draft: Draft, pod: Pod) -> bool:
    """The job can train without it, so its troubles spend no budget."""
    active = draft.control.active
    return pod.id not in active.members if active else pod.index is None


def _crash(draft: Draft, crashed: list[Pod]) -> Cause | None:
    draft.retire(*crashed)
    for pod in crashed:
        if _is_extra(draft, pod):
            nodes.avoid(draft, pod.node, "PodFailed", nodes.CROWDED_SECONDS)
        # A worker that died with the last attempt has been counted with it.
        elif pod.exit and draft.report_of(pod) is None:
            # Peers with the same fault are about to crash too, and must not be counted one by one.
            draft.retire(*(peer for peer in draft.held() if not (peer.report and peer.report.prepared)))
            return failure_cause(pod.index, pod, failure_of(pod.exit))
    return None


def _time_out(draft: Draft, pods: list[Pod]) -> Cause | None:
    limit = parse_duration(draft.spec.recovery.start_timeout)
    # An agent that was ready before gets the time afresh, to reconnect or to import a new program.
    restarted = max(draft.control.phase_since, draft.control.edited_at)

    def since(pod: Pod) -> float:
        afresh = max(restarted, 0 if pod.connected else pod.heard_at) if pod.started else 0
        # With no operator, no gate is lifted.
        return max(pod.created, afresh, draft.world.listening_since)

    late = [pod for pod in unready(draft, pods) if draft.now - since(pod) > limit]
    needed = [pod for pod in pods if not _is_extra(draft, pod)]
    # If no worker at all came up, the fault is not with their nodes.
    hopeless = bool(late and needed) and len(unready(draft, needed)) == len(needed)
    draft.retire(*late)
    if not hopeless:
        for pod in late:
            nodes.avoid(draft, pod.node, "StartTimeout", nodes.REJECTING_SECONDS)
    first = next((pod for pod in late if not _is_extra(draft, pod)), None)
    if first is None:
        return None
    message = f"not ready within {format_duration(limit)}: {_why_unready(first)}"
    return Cause("StartTimeout", message, own_fault=True, fatal=hopeless, worker=first.index, node=first.node)


def waiting_for(behind: list[Pod], total: int) -> Problem:
    """Kubernetes' own word on a pod says the most. Otherwise, names the one that is furthest behind."""
    pod = min(behind, key=lambda pod: (pod.waiting is None, pod.bound, pod.started, pod.connected))
    if pod.waiting:
        return Problem(pod.waiting.reason, _why_unready(pod))
    return Problem("StartingPods", f"{total - len(behind)} of {total} workers ready; {_why_unready(pod)}")


def _why_unready(pod: Pod) -> str:
    if pod.waiting:
        detail = ": ".join(filter(None, [pod.waiting.reason, pod.waiting.message]))
    elif not pod.started:
        detail = "its container is starting" if pod.bound else "it is being scheduled"
    else:
        detail = "its agent is importing" if pod.connected else "its agent has not reached the operator"
    return f"{where(pod.index, pod)}: {detail}"
