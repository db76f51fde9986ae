"""The Hugging Face folder that a job leaves behind. It is made from the last checkpoint."""

import logging
import re
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from drawbar import FatalError, activity, durable, lookups
from drawbar.checkpoint.export import export
from drawbar.folder import Staging, layout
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
    last = staging.folder / layout.step_name(run.completed)
    # A job that starts from another's finished checkpoint makes no step, and has none of its own.
    last = last if last.exists() else run.resumed_from or last
    written = staging.begin(run.completed)
    with activity("writing the model", watch=lambda: size_of([written.parent])):
        export(last, written, published=True)
    publish(staging, written, staging.folder / spec.output)
    log.info("the model is in %s", staging.folder / spec.output)


def publish(staging: Staging, written: Path, out: Path) -> None:
    """Through the staging folder, as a commit goes, so that a stale attempt fails. What was there is kept."""
    gate = staging.home / layout.STAGING
    staged = written.rename(gate / written.name)
    lookups.refresh(out)
    if out.exists():
        aside = f"{layout.ASIDE_PREFIX}{out.name}-replaced-{staging.epoch}"
        staging.finish_setting_aside(out.rename(gate / aside))
    out.parent.mkdir(parents=True, exist_ok=True)
    staged.rename(out)
    durable.sync(out.parent)
