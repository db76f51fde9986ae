"""The names in a job's folder."""

import re
from pathlib import Path

SET_ASIDE = "set-aside"

# Inside an epoch's folder.
OWNER = "owner.json"
HEARTBEAT = "heartbeat"
RESERVE = "reserve"
STAGING = "staging"
WRITING = "writing"
TRASH = "trash"
ASIDE_PREFIX = "aside-"


def step_name(step: int) -> str:
    return f"step-{step:09d}"


def epoch_name(epoch: int) -> str:
    return f"epoch-{epoch:09d}"


def committed_steps(folder: Path) -> list[int]:
    """Oldest first."""
    return _numbers(folder, "step")


def epochs(folder: Path) -> list[int]:
    return _numbers(folder, "epoch")


def _numbers(folder: Path, prefix: str) -> list[int]:
    pattern = re.compile(prefix + r"-([0-9]{9}|[1-9][0-9]{9,})")
    return sorted(int(match[1]) for path in folder.iterdir() if (match := pattern.fullmatch(path.name)))
