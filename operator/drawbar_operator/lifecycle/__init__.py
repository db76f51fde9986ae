"""A job's life as one pure function: `decide(World) -> Decision`.

It does no I/O and reads no clock. All that it remembers is in the job's status, so a caller stores
`Decision.status` before it acts on the rest, and may be restarted at any moment.
"""

from drawbar_operator.lifecycle.decide import decide
from drawbar_operator.lifecycle.gang import new_pods
from drawbar_operator.lifecycle.goodput import time_spent
from drawbar_operator.lifecycle.model import (
    Action,
    Create,
    Decision,
    Delete,
    DeleteJob,
    Event,
    Exit,
    Need,
    Offer,
    Pod,
    Problem,
    Relabel,
    Timings,
    Ungate,
    World,
)
from drawbar_operator.lifecycle.throttle import is_urgent

__all__ = [
    "Action",
    "Create",
    "Decision",
    "Delete",
    "DeleteJob",
    "Event",
    "Exit",
    "Need",
    "Offer",
    "Pod",
    "Problem",
    "Relabel",
    "Timings",
    "Ungate",
    "World",
    "decide",
    "is_urgent",
    "new_pods",
    "time_spent",
]
