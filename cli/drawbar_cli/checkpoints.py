"""Finds checkpoints and sums them up, for `inspect` and `export`."""

from dataclasses import dataclass
from pathlib import Path

from drawbar.folder.layout import committed_steps, epochs, is_checkpoint, others_in, step_name, step_of
from drawbar_cli.errors import BadInput
from drawbar_cli.terminal import printable


@dataclass
class Summary:
    path: str
    # complete (files of the right sizes), verified (every byte), damaged or unreadable
    state: str
    problem: str = ""
    step: int | None = None
    time: str = ""
    ranks: int | None = None
    bytes: int | None = None
    io: str = ""


def checkpoints_in(folder: Path) -> list[Path]:
    """The folder itself if it is a checkpoint, else a job's checkpoints, oldest first."""
    try:
        found = (
            [folder] if is_checkpoint(folder) else [folder / step_name(s) for s in committed_steps(folder)]
        )
        if found:
            return found
        nearby = others_in(folder)
    except OSError as error:
        raise BadInput(printable(str(error))) from None
    advice = f"; name one, such as {nearby[0]}" if nearby else advice_on_jobs_below(folder)
    raise BadInput(printable(f"{folder} is neither a checkpoint nor a job's folder that has one{advice}"))


def advice_on_jobs_below(folder: Path) -> str:
    """For the folder of `drawbar run --dir`, or a namespace's within it."""
    steps = (path for depth in ("*/step-*", "*/*/step-*") for path in folder.glob(depth))
    first = next((path for path in steps if step_of(path) is not None), None)
    return f"; name a job's folder, such as {first.parent}" if first else ""


def summarize(folder: Path, verify: bool) -> Summary:
    from drawbar.checkpoint import CheckpointError, Damaged, read_manifest
    from drawbar.checkpoint.verification import check_against

    summary = Summary(str(folder), "verified" if verify else "complete")
    try:
        manifest = read_manifest(folder)
        summary.step, summary.time, summary.io = manifest.step, manifest.time, manifest.io
        summary.ranks, summary.bytes = manifest.world_size, manifest.bytes
        if step_of(folder) not in (None, manifest.step) and epochs(folder.parent):  # as a job would judge it
            raise Damaged(f"{folder} has the manifest of step {manifest.step}")
        check_against(folder, manifest, every_byte=verify)
    except CheckpointError as error:
        summary.state = "damaged" if isinstance(error, Damaged) else "unreadable"
        summary.problem = str(error)
    return summary
