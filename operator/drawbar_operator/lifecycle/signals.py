"""Why a worker was sent SIGTERM.

Its agent tells of the signal at once, but only Kubernetes knows the reason, and that word can come
later: by a slower watch, or from a kubelet that tells of an eviction only once the pod has ended.
"""

from drawbar_operator.lifecycle.causes import (
    TERMINATED,
    Cause,
    Member,
    departure_cause,
    failure_cause,
    failure_of,
)

# A kubelet takes one to three seconds, or as long as the pod's sidecars do. The job's GPUs idle meanwhile.
_PATIENCE_SECONDS = 10


def explain(stop: Cause, members: list[Member]) -> Cause:
    """The best cause known by now for a stop that began with a bare signal."""
    if stop.reason != TERMINATED:
        return stop
    causes = [cause for member in members if (cause := _why_leaving(member))]
    return min(causes, key=lambda cause: cause.reason == TERMINATED, default=stop)


def awaits_word(cause: Cause, members: list[Member], waited: float) -> bool:
    """Whether ranks that have ended should wait for Kubernetes to say why."""
    unfinished = any(member.pod and member.pod.signalled and not member.pod.finished for member in members)
    return cause.reason == TERMINATED and unfinished and waited < _PATIENCE_SECONDS


def _why_leaving(member: Member) -> Cause | None:
    pod = member.pod
    if member.fate == "Succeeded":
        return None
    if pod and pod.exit and pod.exit.reason == "Evicted" and not (pod.disruption or pod.exit.rejected):
        # With no disruption on record, it went over a limit of its own.
        return failure_cause(member.index, pod, failure_of(pod.exit))
    return departure_cause(member.index, pod) if pod is None or pod.leaving else None
