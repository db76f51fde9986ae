"""Tells a dead node from its agent's silence, long before Kubernetes gives up on its pods.

Silence alone proves nothing, since the operator's own link may be what is broken. It takes a
witness: Kubernetes has lost the node too, or other agents are heard and their ranks are stuck.
"""

from drawbar_operator.lifecycle.draft import Draft
from drawbar_operator.lifecycle.model import Pod

# Peers count as stuck after this many times a step's usual length.
_STEPS_OF_PATIENCE = 3


def _silent_for(draft: Draft, pod: Pod) -> float:
    return draft.now - max(pod.heard_at, draft.world.listening_since)


def _is_heard(draft: Draft, pod: Pod) -> bool:
    return pod.connected and draft.now - pod.heard_at < draft.world.timings.silence / 3


def dead_members(draft: Draft, members: list[Pod]) -> set[str]:
    if not draft.has_agents:
        return {pod.id for pod in members if not pod.node_ready}
    silent = [pod for pod in members if _silent_for(draft, pod) > draft.world.timings.silence]
    witnesses = [pod for pod in members if _is_heard(draft, pod)] if silent else []
    stuck = bool(witnesses) and all(_is_stuck(draft, pod) for pod in witnesses)
    return {pod.id for pod in silent if stuck or not pod.node_ready}


def dead_idlers(draft: Draft, idlers: list[Pod]) -> list[Pod]:
    """Among pods with no ranks to lose. One that was never heard may just be starting."""
    others_are_heard = any(_is_heard(draft, pod) for pod in draft.pods.values())

    def is_dead(pod: Pod) -> bool:
        if pod.report is None:
            return not pod.node_ready
        silent = _silent_for(draft, pod) > draft.world.timings.silence
        return silent and (others_are_heard or not pod.node_ready)

    return [pod for pod in idlers if is_dead(pod)]


def _is_stuck(draft: Draft, pod: Pod) -> bool:
    report = draft.report_of(pod)
    if report is None or report.state == "Succeeded":
        return False
    if report.state != "Running":
        return True
    if report.progress is None:
        # A script that never reports steps may be training happily.
        return report.uses_run or draft.status.progress is not None or draft.spec.train is not None
    patience = max(draft.world.timings.silence / 2, _STEPS_OF_PATIENCE * report.progress.step_seconds)
    return report.uses_run and report.progress.since_step > patience
