"""Which nodes a job keeps away from, and on what evidence.

Failures that keep beginning on one node prove nothing, since a bug in rank 0 looks the same. So the
worker is moved, if there is room, and the node is blamed only if the job is well without it.
"""

from drawbar_api.status import AvoidedNode
from drawbar_api.units import format_duration, format_time, parse_time
from drawbar_operator.lifecycle.draft import Draft

_STRIKES = 3
_MAX_AVOIDED = 256
BLAMED_SECONDS = 3600
REJECTING_SECONDS = 600
# Until Kubernetes has noticed too, and marks the node itself.
_LOST_SECONDS = 60
# Long enough to try elsewhere first. Usually another pod just took the room.
CROWDED_SECONDS = 20

# What other jobs in the namespace do well to heed.
SHARED_REASONS = ("NodeLost", "PodRejected", "RepeatedFailures")


def avoid(draft: Draft, node: str, reason: str, seconds: float) -> None:
    others = [entry for entry in draft.status.avoided_nodes if entry.node != node]
    entry = AvoidedNode(node=node, reason=reason, until=format_time(draft.now + seconds))
    if len(others) == len(draft.status.avoided_nodes):
        draft.note("AvoidingNode", f"Avoiding {node} for {format_duration(seconds)}: {reason}", warning=True)
    draft.status.avoided_nodes = [*others, entry][-_MAX_AVOIDED:]


def avoid_lost(draft: Draft, node: str) -> None:
    avoid(draft, node, "NodeLost", _LOST_SECONDS)


def forget_expired(draft: Draft) -> None:
    entries = draft.status.avoided_nodes
    draft.status.avoided_nodes = [entry for entry in entries if parse_time(entry.until) > draft.now]


def to_avoid(draft: Draft) -> frozenset[str]:
    own = {entry.node for entry in draft.status.avoided_nodes}
    suspect = {draft.control.suspect} if draft.control.suspect else set()
    return frozenset(own | suspect)


def note_failure(draft: Draft, node: str | None) -> None:
    control = draft.control
    if control.suspect and all(pod.node != control.suspect for pod in draft.held()):
        control.suspect = None  # it fails without that node too
    if node is None or len(control.failed_on) == _STRIKES:
        return  # one move in a row of failures is enough to tell
    control.failed_on = [*control.failed_on, node] if node in control.failed_on else [node]
    if len(control.failed_on) == _STRIKES:
        control.suspect = node


def note_health(draft: Draft) -> None:
    control = draft.control
    suspect = control.suspect
    if suspect and any(pod and pod.node == suspect for pod in draft.members()):
        if not control.failed_on:
            return  # a straggler, and this is the checkpoint before its move
    elif suspect:
        avoid(draft, suspect, "RepeatedFailures" if control.failed_on else "Straggler", BLAMED_SECONDS)
    control.failed_on, control.suspect = [], None
