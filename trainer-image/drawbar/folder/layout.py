"""The names in a job's folder."""

import itertools
import re
from pathlib import Path

from drawbar import lookups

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


def step_of(path: Path) -> int | None:
    return number_in(path.name, "step")


def epoch_name(epoch: int) -> str:
    return f"epoch-{epoch:09d}"


def committed_steps(folder: Path) -> list[int]:
    """Oldest first."""
    return _numbers(folder, "step")


def epochs(folder: Path) -> list[int]:
    return _numbers(folder, "epoch")


def is_checkpoint(folder: Path) -> bool:
    """Whole or not."""
    lookups.refresh(folder)
    return (folder / "manifest.json").exists() or any(folder.glob("rank-*.safetensors"))


def others_in(folder: Path) -> list[Path]:
    """Checkpoints directly below the folder, whatever their names."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and is_checkpoint(path))


def free_name(wanted: str, folder: Path) -> str:
    taken = {path.name for path in folder.iterdir()}
    names = itertools.chain([wanted], (f"{wanted}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def number_in(name: str, prefix: str) -> int | None:
    match = re.fullmatch(prefix + r"-([0-9]{9}|[1-9][0-9]{9,})", name)
    return int(match[1]) if match else None


def _numbers(folder: Path, prefix: str) -> list[int]:
    return sorted(number for path in folder.iterdir() if (number := number_in(path.name, prefix)) is not None)
