"""What Lightning's own callbacks lose in a resume, or do to a fit."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    EarlyStopping,
    GradientAccumulationScheduler,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
)

from drawbar.signs import FatalError


def is_search(trainer: Trainer) -> bool:
    """Whether this fit is only the Tuner's, whose steps are thrown away."""
    finders = _of_kind(trainer, LearningRateFinder, BatchSizeFinder)
    if any(finder._early_exit for finder in finders):
        return True
    if finders:
        raise FatalError(
            "BadScript",
            f"{type(finders[0]).__name__} would search again in each resume: use the Tuner before fit",
        )
    return False


def stopped_early(trainer: Trainer) -> bool:
    """Whether EarlyStopping has ever decided to, in this fit or in one whose checkpoint it began from."""
    return any(
        each.stopped_epoch or getattr(each, "stopping_reason_message", None)  # which tells of epoch 0
        for each in _of_kind(trainer, EarlyStopping)
    )


def without_folders(trainer: Trainer) -> list[ModelCheckpoint]:
    """Before their first setup, which puts them under a logger's version: another one at each start."""
    return [each for each in _of_kind(trainer, ModelCheckpoint) if each.dirpath is None]


def keep_folder(trainer: Trainer, callback: ModelCheckpoint, saved: Mapping[str, Any]) -> None:
    """In a new folder it would forget its best scores."""
    folder = saved.get(callback.state_key, {}).get("dirpath")
    if folder and callback.file_exists(folder, trainer):
        callback.dirpath = folder


def reenter_epoch(trainer: Trainer) -> None:
    """A resume within an epoch skips this hook, in which these set the epoch up. They can do so twice."""
    for callback in _of_kind(trainer, GradientAccumulationScheduler, StochasticWeightAveraging):
        callback.on_train_epoch_start(trainer, trainer.lightning_module)


def end_training(trainer: Trainer) -> None:
    """With no step left, Lightning skips these hooks. In them, averaged weights replace the last ones."""
    for averaging in _of_kind(trainer, StochasticWeightAveraging):
        # It notes this in an extra epoch for batch norm, and does not save it.
        averaging._accumulate_grad_batches = trainer.accumulate_grad_batches
    trainer.fit_loop.on_run_start()
    trainer.fit_loop.on_run_end()


def _of_kind(trainer: Any, *kinds: type) -> list[Any]:
    return [each for each in trainer.callbacks if isinstance(each, kinds)]
