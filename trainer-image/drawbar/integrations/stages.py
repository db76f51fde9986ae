"""A script may train several times, as in fine-tuning and then alignment. A job has one checkpoint folder."""

import warnings

from drawbar import link
from drawbar.run.settings import job_checkpointing


def is_later_stage() -> bool:
    """Whether the job's checkpoints are of a training that this process has finished. It warns if so.

    A later stage would resume from them. If it saved there, a restart would give the first stage its weights.
    """
    later = link.current().state.run == "detached" and job_checkpointing() is not None
    if later:
        warnings.warn(
            "the job's checkpoints are of this script's first training, so Drawbar does not save this one, "
            "and a restart repeats it. Give each stage a job of its own.",
            stacklevel=2,
        )
    return later
