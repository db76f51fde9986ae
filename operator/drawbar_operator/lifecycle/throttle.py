"""Which changes of status must be stored before anything is done, and which can wait."""

from typing import Any

from drawbar_api.status import JobStatus

# Nothing is done on the strength of these, and a restarted operator learns them again from the agents.
_CAN_WAIT: dict[str, Any] = {
    "progress": True,
    "checkpoint": True,
    "message": True,
    "conditions": {"__all__": {"message"}},
    "control": {
        "kept_seconds": True,
        "saving_seconds": True,
        # An agent that has halted says so, which halts the rest again.
        "active": {"slow", "halting_since"},
    },
}


def is_urgent(stored: JobStatus, new: JobStatus) -> bool:
    if (stored.checkpoint is None) != (new.checkpoint is None):
        return True
    return stored.model_dump(exclude=_CAN_WAIT) != new.model_dump(exclude=_CAN_WAIT)
