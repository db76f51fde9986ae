"""What rank 0 learns from a job's folder before an attempt takes it."""

import contextlib
from pathlib import Path

from drawbar import checkpoint, lookups
from drawbar.folder import layout
from drawbar.run.record import recorded_rewind
from drawbar.signs import FatalError


def is_unclaimed(folder: Path) -> bool:
    """New, or copied or cleared up without the epoch that holds its owner's record."""
    lookups.refresh(folder)
    with contextlib.suppress(OSError):  # the claim has the better message
        return not layout.epochs(folder)
    return False


def refuse_a_checkpoint(folder: Path) -> None:
    """The run would start at step 0, and be deleted with that checkpoint."""
    if _manifest(folder):
        raise FatalError(
            "FolderIsCheckpoint",
            f"{folder} is one checkpoint, not a folder for them. To resume, name the folder that holds the "
            "step-N folders. To branch off, use initFrom, or copy a step-N folder into a new one",
        )


def last_rewind(folder: Path) -> int | None:
    """The `rewindTo` under which the newest checkpoint was saved."""
    manifests = (_manifest(folder / layout.step_name(step)) for step in layout.committed_steps(folder)[::-1])
    newest = next(filter(None, manifests), None)
    return recorded_rewind(newest.metadata or {}) if newest else None


def overlooked(folder: Path) -> str:
    """A note for an attempt that starts at step 0 beside a checkpoint of another name."""
    with contextlib.suppress(OSError):
        for path in filter(_manifest, layout.others_in(folder)):
            return (
                f"starting at step 0: {path.name} is a checkpoint, but not named like {layout.step_name(100)}"
            )
    return ""


def _manifest(path: Path) -> checkpoint.Manifest | None:
    with contextlib.suppress(checkpoint.CheckpointError):
        return checkpoint.read_manifest(path)
    return None
