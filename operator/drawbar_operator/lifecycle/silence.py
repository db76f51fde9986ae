"""Tells a dead node from its agent's silence, long before Kubernetes gives up on its pods.

Silence alone proves nothing, since the operator's own link may be what is broken. It takes a
witness: Kubernetes has lost the node too, or other agents are heard and their ranks are stuck.
"""

import math

from drawbar_api.units import parse_duration
from drawbar_operator.lifecycle.draft import Draft
from drawbar_operator.lifecycle.model import Pod

# Peers count as stuck after this many times a step's usual length.
_STEPS_OF_PATIENCE = 3
# An agent dials as soon as its container runs, so it gets this share of the start timeout, and this at least.
_DIALLING_SHARE = 0.1
_DIALLING_SECONDS = 120


def _silent_for(draft: Draft, pod: Pod) -> float:
    return draft.now - max(pod.heard_at, draft.world.listening_since)


def is_heard(draft: Draft, pod: Pod) -> bool:
    return pod.connected and draft.now - pod.heard_at < draft.world.timings.silence / 3


def dead_members(draft: Draft, members: list[Pod]) -> set[str]:
    if not draft.has_agents:
        return {pod.id for pod in members if not pod.node_ready}
    silent = [pod for pod in members if _silent_for(draft, pod) > draft.world.timings.silence]
    witnesses = [pod for pod in members if is_heard(draft, pod)] if silent else []
    stuck = bool(witnesses) and all(_is_stuck(draft, pod) for pod in witnesses)
    # A node that is cut off from the control plane alone goes on training.
    stepped = min((_since_step(draft, pod) for pod in witnesses), default=math.inf)
    margin = draft.world.timings.silence
    lost = [pod for pod in silent if not pod.node_ready and _silent_for(draft, pod) - stepped < margin]
    return {pod.id for pod in (silent if stuck else lost)}


def _since_step(draft: Draft, pod: Pod) -> float:
    report = draft.report_of(pod)
    progress = report.progress if report and report.state == "Running" else None
    return progress.since_step if progress else math.inf


def dead_idlers(draft: Draft, idlers: list[Pod]) -> list[Pod]:
    """Among pods with no ranks to lose. One that was never heard may just be starting."""
    others_are_heard = any(is_heard(draft, pod) for pod in draft.pods.values())

    def is_dead(pod: Pod) -> bool:
        if pod.report is None:
            return not pod.node_ready
        silent = _silent_for(draft, pod) > draft.world.timings.silence
        return silent and (others_are_heard or not pod.node_ready)

    return [pod for pod in idlers if is_dead(pod)]


def unreachable(draft: Draft, idlers: list[Pod]) -> list[Pod]:
    """Those that run and have never been heard, while a peer has been all along: their network is down."""
    unheard = [(pod, pod.seen_started_at) for pod in idlers if pod.report is None and not pod.exit]
    if not unheard:
        return []
    witnessed = min(
        (pod.connected_at for pod in draft.pods.values() if is_heard(draft, pod)), default=math.inf
    )
    patience = max(_DIALLING_SECONDS, _DIALLING_SHARE * parse_duration(draft.spec.recovery.start_timeout))
    return [
        pod for pod, since in unheard if since is not None and draft.now - max(since, witnessed) > patience
    ]


def _is_stuck(draft: Draft, pod: Pod) -> bool:
    report = draft.report_of(pod)
    if report is None or report.state == "Succeeded":
        return False
    if report.state != "Running":
        return True
    if report.progress is None:
        # A script that never reports steps may be training happily.
        return report.uses_run or draft.expects_steps
    patience = max(draft.world.timings.silence / 2, _STEPS_OF_PATIENCE * report.progress.step_seconds)
    return report.uses_run and report.progress.since_step > patience
