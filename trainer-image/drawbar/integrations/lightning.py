"""Drawbar for Lightning's `Trainer`, which goes on writing and reading its own checkpoints."""

import contextlib
import math
import signal
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.utilities import move_data_to_device

from drawbar.integrations import lightning_callbacks as others
from drawbar.integrations.lightning_data import (
    DataPosition,
    close_epoch,
    go_on_as_if_never_stopped,
    reopen_epoch,
)
from drawbar.integrations.lightning_resize import (
    drop_unfit_states,
    epoch_shape,
    keeps_its_batch_number,
    move_to_same_rows,
)
from drawbar.integrations.stages import is_later_stage
from drawbar.run import Run
from drawbar.signs import FatalError, alive

_FILE = "lightning.ckpt"
_STOPPED_EARLY = "drawbar_stopped_early"
_CUT_SHORT = "drawbar_cut_short"  # which of the trainer's fits reached max_steps within an epoch
_METRICS = "drawbar_metrics"
_EPOCH_SHAPE = "drawbar_epoch_shape"


class DrawbarCallback(Callback):
    """`Trainer(callbacks=[DrawbarCallback()])`. `options` are those of `drawbar.Run`."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._run: Run | None = None
        self._fitted: Trainer | None = None
        self._fits, self._cut_short = 0, False
        self._without_folders: list[ModelCheckpoint] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._without_folders += others.without_folders(trainer)
        self._goes_on = trainer is self._fitted  # a Trainer's next fit counts on from its last
        if stage != "fit" or others.is_search(trainer) or (not self._goes_on and is_later_stage()):
            return
        found: list[Path] = []
        self._fitted, self._data = trainer, DataPosition()
        self._fits, self._cut_short = self._fits + 1 if self._goes_on else 1, False
        self._changes = contextlib.ExitStack()
        run = Run(
            save=lambda folder: _save(trainer, folder / _FILE),
            load=lambda folder: found.append(folder / _FILE),
            epoch_start=self._data,
            **self._options,
        )
        self._run = self._changes.enter_context(run)
        self._sigterm = signal.getsignal(signal.SIGTERM)
        self._resumed, self._stopped_early = bool(found), False
        self._metrics: dict[str, Any] = {}
        self._batches_before_resize: float | None = None
        if found:
            self._data.note_restored()
            self._resume_from(trainer, found[-1])
        self._wrap_fit(trainer)
        self._wrap_loops(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.should_stop and others.stopped_early(trainer):  # Lightning would resume and train on
            checkpoint[_STOPPED_EARLY] = True
        if self._cut_short:
            checkpoint[_CUT_SHORT] = self._fits
        # Schedulers and callbacks may ask for one before it is next logged.
        # Sharded strategies load each tensor to where it was: all ranks would take room on rank 0's GPU.
        checkpoint[_METRICS] = move_data_to_device(dict(trainer._logger_connector._callback_metrics), "cpu")
        checkpoint[_EPOCH_SHAPE] = epoch_shape(trainer)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        shape = checkpoint.get(_EPOCH_SHAPE)  # checkpoints of earlier releases have none
        if self._run is not None and self._resumed and shape and shape["ranks"] != trainer.world_size:
            self._batches_before_resize = shape["batches"]
        if self._run is not None and self._run.restored_own:
            self._stopped_early = _STOPPED_EARLY in checkpoint and not self._goes_on
            self._metrics = checkpoint.get(_METRICS, {})
            if checkpoint.get(_CUT_SHORT) == self._fits:
                reopen_epoch(checkpoint)
            for callback in self._without_folders:
                others.keep_folder(trainer, callback, checkpoint["callbacks"])

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._take_back_sigterm()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is None:
            return
        self._take_back_sigterm()
        total = trainer.estimated_stepping_batches
        self._total = int(total) if math.isfinite(total) and total > 0 else None
        self._global_step = trainer.global_step
        before, self._batches_before_resize = self._batches_before_resize, None
        reads_again = before is not None and drop_unfit_states(trainer)
        if self._resumed and not trainer.fit_loop.restarted_mid_epoch:
            go_on_as_if_never_stopped(trainer)
        elif before is not None and (reads_again or not keeps_its_batch_number(trainer)):
            move_to_same_rows(trainer, before)
            if reads_again:
                self._data.note_resized()
        self._run._watch(trainer.model or pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._run is None or trainer.global_step == self._global_step:  # gradients are accumulating
            return
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        # With a gradient scaler, a loss that is not finite only skips a step.
        if loss is not None and getattr(trainer.precision_plugin, "scaler", None) is None:
            self._run.report(loss=loss.mean() * trainer.accumulate_grad_batches)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        alive()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None and not trainer.sanity_checking:
            self._run.report(validation_loss=trainer.callback_metrics.get("val_loss"))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._leave(exception)

    def _wrap_fit(self, trainer: Trainer) -> None:
        fit, end = trainer.fit_loop.run, trainer.fit_loop.on_run_end

        def run_fit() -> None:
            if self._stopped_early and others.stopped_early(trainer):  # unless the callback is gone
                trainer.should_stop = True
            restored = move_data_to_device(self._metrics, trainer.strategy.root_device)
            trainer._logger_connector._callback_metrics.update(restored)
            fit()
            if self._run is not None:  # no step was left
                self._leave(None)
                if self._resumed:
                    close_epoch(trainer)
                    others.end_training(trainer)

        def on_run_end() -> None:
            self._leave(None)  # the last checkpoint is of the last step's weights, not of averaged ones
            end()

        self._replace(trainer.fit_loop, "run", run_fit)
        self._replace(trainer.fit_loop, "on_run_end", on_run_end)

    def _wrap_loops(self, trainer: Trainer) -> None:
        """No event comes after all of a step: the other callbacks, the validation and the schedulers."""
        epochs, batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
        start_epoch, end_batch, end_epoch = (
            batches.on_run_start,
            batches.on_advance_end,
            epochs.on_advance_end,
        )

        def on_epoch_start(fetcher: Any) -> None:
            if self._resumed and epochs.restarted_mid_epoch:
                others.reenter_epoch(trainer)
            self._data.begin_epoch(trainer, fetcher)
            start_epoch(fetcher)
            go_on_as_if_never_stopped(trainer)

        def on_batch_end(fetcher: Any) -> None:
            end_batch(fetcher)
            # Resumed from an epoch's last batch, Lightning would skip the epoch's end.
            stops_early = batches.done and others.stopped_early(trainer)
            if not (trainer.is_last_batch or _has_no_step_left(trainer) or stops_early):
                self._end_step(trainer)

        def on_epoch_end() -> None:
            cut_short = _has_no_step_left(trainer) and not batches._num_ready_batches_reached()
            end_epoch()
            self._cut_short = cut_short
            self._end_step(trainer)

        self._replace(batches, "on_run_start", on_epoch_start)
        self._replace(batches, "on_advance_end", on_batch_end)
        self._replace(epochs, "on_advance_end", on_epoch_end)

    def _end_step(self, trainer: Trainer) -> None:
        if self._run is not None and trainer.global_step != self._global_step:
            self._global_step = trainer.global_step
            self._run.step(self._total)

    def _leave(self, error: BaseException | None) -> None:
        if self._run is not None:
            self._run = None
            self._changes.__exit__(type(error) if error else None, error, None)

    def _replace(self, target: object, name: str, method: object) -> None:
        setattr(target, name, method)
        self._changes.callback(delattr, target, name)

    def _resume_from(self, trainer: Trainer, path: Path) -> None:
        """`fit` has chosen its `ckpt_path` before any callback runs."""
        if not path.exists():
            raise FatalError("CheckpointMismatch", f"{path.parent} was not written by Lightning")
        connector = trainer._checkpoint_connector
        resume = connector.resume_start
        self._replace(connector, "resume_start", lambda _=None, **options: resume(str(path), **options))
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch")
        restore_loaders = trainer.fit_loop._load_combined_loader_states

        def restore_unless_resized() -> None:
            if self._batches_before_resize is not None:
                drop_unfit_states(trainer)
            restore_loaders()

        self._replace(trainer.fit_loop, "_load_combined_loader_states", restore_unless_resized)

    def _take_back_sigterm(self) -> None:
        """Lightning's handler would exit with 0, and with no checkpoint."""
        if self._run is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._sigterm)


def _has_no_step_left(trainer: Trainer) -> bool:
    return 0 <= trainer.max_steps <= trainer.global_step


def _save(trainer: Trainer, path: Path) -> None:
    """Drawbar commits whatever is in the folder when this returns."""
    writer = trainer.strategy.checkpoint_io
    if isinstance(writer, AsyncCheckpointIO) and writer.checkpoint_io is not None:
        trainer.strategy.checkpoint_io = writer.checkpoint_io
    try:
        trainer.save_checkpoint(path, weights_only=False)
    finally:
        trainer.strategy.checkpoint_io = writer
