"""Planned stops: each reason to end an attempt at a checkpoint barrier."""

from collections.abc import Iterable

from drawbar_api import wire
from drawbar_api.status import ActiveAttempt, Stop
from drawbar_api.units import parse_duration
from drawbar_operator.lifecycle import finish, signals
from drawbar_operator.lifecycle.causes import TERMINATED, Cause, Member, departure_cause, where
from drawbar_operator.lifecycle.draft import Draft
from drawbar_operator.lifecycle.model import Delete, Pod, Problem


def begin_if_due(draft: Draft, active: ActiveAttempt, members: list[Member], broken: bool) -> None:
    """A pod that is leaving explains a broken attempt. The job's own wishes can wait for a whole one."""
    present = [(member.index, member.pod) for member in members if member.pod and member.fate != "Succeeded"]
    everyone = [pod for pod in draft.members() if pod]
    edited, blocker = active.revision != draft.revision, draft.world.blocker
    if leaving := next(((index, pod) for index, pod in present if pod.leaving), None):
        begin(draft, active, departure_cause(*leaving))
    elif broken:
        return
    elif draft.spec.suspend:
        begin(draft, active, Cause("Suspended", "the job was suspended"), everyone)
    elif deadline := finish.passed_deadline(draft):
        begin(draft, active, Cause(deadline.reason, deadline.message))
    elif edited and not blocker:
        begin(draft, active, Cause("Edited", "the spec was edited"))
    elif sick := next(((index, pod) for index, pod in present if draft.fault_of(pod)), None):
        index, pod = sick
        message = f"the node of {where(index, pod)} reports {pod.node_fault}"
        begin(draft, active, Cause("UnhealthyNode", message, worker=index, node=pod.node), [pod])
    elif stopped := next((member for member in members if member.fate == "Stopped"), None):
        message = f"the ranks of {where(stopped.index, stopped.pod)} were sent SIGTERM"
        begin(draft, active, Cause(TERMINATED, message, worker=stopped.index))
    elif edited and blocker:
        draft.warning = f"the last edit is not applied: {blocker.message}"


def begin(draft: Draft, active: ActiveAttempt, cause: Cause, give_up: Iterable[Pod] = ()) -> None:
    active.stop = Stop(
        reason=cause.reason,
        message=cause.message,
        since=draft.now,
        worker=cause.worker,
        node=cause.node,
        give_up=[pod.id for pod in give_up],
    )
    active.request = None  # asked again of the next attempt
    draft.note("Stopping", f"Stopping attempt {draft.status.attempt}: {cause.message}")


def carry_on(draft: Draft, cause: Cause) -> None:
    draft.why = Problem("Stopping", f"stopping: {cause.message}")
    if not draft.has_agents:
        # SIGTERM is the only barrier that PerPod ranks hear.
        grace = parse_duration(draft.spec.recovery.grace_period)
        draft.actions += [Delete(p.name, grace) for p in draft.members() if p and not (p.deleting or p.gone)]


def cause_of(stop: Stop, members: list[Member]) -> Cause:
    return signals.explain(Cause(stop.reason, stop.message, worker=stop.worker, node=stop.node), members)


def barrier(draft: Draft) -> wire.Barrier:
    return wire.Barrier(f"{draft.job.metadata.uid[:8]}-stop-{draft.status.attempt}", stop=True)
