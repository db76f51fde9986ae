"""The Hugging Face folder that a job leaves behind. It is made from the last checkpoint."""

import filecmp
import logging
import os
import re
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from drawbar import FatalError, activity, durable, lookups
from drawbar.checkpoint import StorageError
from drawbar.checkpoint.export import export
from drawbar.folder import Staging, layout
from drawbar.signs import getting_on
from drawbar.train.cache import FOLDER, size_of
from drawbar_api.train import Train

if TYPE_CHECKING:
    from drawbar import Run

log = logging.getLogger(__name__)


def check_output(spec: Train) -> None:
    first = PurePosixPath(spec.output).parts[0]
    if first in (layout.SET_ASIDE, FOLDER) or re.fullmatch(r"(step|epoch)-\d+", first):
        raise FatalError("BadSpec", f"train.output: Drawbar itself uses the name {first} in the job's folder")


def write_output(run: "Run", spec: Train) -> None:
    """On rank 0, once the run has ended."""
    saver = run._boundary.saver
    if saver is None:
        log.warning("the job has no checkpoint volume, so the model is not saved")
        return
    staging = saver._leaders()
    # A job that starts from another's finished checkpoint makes no step, and has none of its own.
    last = staging.folder / layout.step_name(run.completed) if saver.commit else run.resumed_from
    assert last is not None
    written, out = staging.begin(run.completed), staging.folder / spec.output
    with activity("writing the model", watch=lambda: size_of([written.parent])):
        try:
            export(last, written, published=True)
        except StorageError as error:
            raise StorageError(f"the model was not written from {last}, which is kept: {error}") from error
        publish(staging, written, out)
    log.info("the model is in %s", out)


def publish(staging: Staging, written: Path, out: Path) -> None:
    """Through the staging folder, as a commit goes, so that a stale attempt fails. What was there is kept."""
    staged = written.rename(staging.home / layout.STAGING / written.name)
    lookups.refresh(out)
    if out.is_dir() and layout.epochs(out):
        raise FatalError("BadSpec", f"train.output: {out} is another job's folder")
    if _same_files(staged, out):  # as when a finished job is run again
        staging.discard(staged)
        staging.empty_trash()
        return
    if os.path.lexists(out):
        aside = staging.move_aside(out, "replaced", "The job wrote another model in its place.")
        log.warning("what was in %s has moved to %s", out, aside)
    out.parent.mkdir(parents=True, exist_ok=True)
    staged.rename(out)
    durable.sync(out.parent)


def _same_files(new: Path, old: Path) -> bool:
    names, others = (
        {path.relative_to(top) for path in top.rglob("*") if path.is_file()} for top in (new, old)
    )
    return names == others and all(filecmp.cmp(new / name, old / name, False) for name in getting_on(names))
