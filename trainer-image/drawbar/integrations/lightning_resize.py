"""Keeps a Lightning job's place in its epoch when a resize changes the number of batches in one."""

import math
from typing import Any

from lightning.pytorch import Trainer


def epoch_shape(trainer: Trainer) -> dict[str, Any]:
    loader = trainer.fit_loop._combined_loader
    limits = list(loader.limits or ()) if loader is not None else []
    return {"ranks": trainer.world_size, "limits": limits, "batches": trainer.num_training_batches}


def is_resized(trainer: Trainer, saved: dict[str, Any]) -> bool:
    """Lightning would go on at the same batch number, which is elsewhere in the data, or past its end."""
    now = epoch_shape(trainer)
    lengths = [saved["batches"], *saved["limits"], *now["limits"]]
    sized = all(0 < length < math.inf for length in lengths)
    return sized and now["ranks"] != saved["ranks"] and now["limits"] != saved["limits"]


def move_to_same_rows(trainer: Trainer, saved: dict[str, Any]) -> None:
    """Rounds down to a whole step, so some rows may come twice, and none is skipped."""
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    done = int(progress.ready * trainer.num_training_batches // saved["batches"])
    done -= done % trainer.accumulate_grad_batches
    progress.ready = progress.started = progress.processed = progress.completed = done
