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

from drawbar.run import Run
from drawbar.run.generators import Generators
from drawbar.signs import FatalError, activity, alive

_FILE = "lightning.ckpt"


class _EpochStart:
    """The generators as the epoch began. They decide its shuffle."""

    def __init__(self) -> None:
        self.generators = Generators().state_dict()

    def state_dict(self) -> dict[str, Any]:
        return self.generators

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.generators = state


class DrawbarCallback(Callback):
    """`Trainer(callbacks=[DrawbarCallback()])`. `options` are those of `drawbar.Run`."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._run: Run | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        found: list[Path] = []
        self._epoch_start, self._first_epoch = _EpochStart(), True
        self._changes = contextlib.ExitStack()
        run = Run(
            save=lambda folder: trainer.save_checkpoint(folder / _FILE, weights_only=False),
            load=lambda folder: found.append(folder / _FILE),
            epoch_start=self._epoch_start,
            **self._options,
        )
        self._run = self._changes.enter_context(run)
        self._sigterm = signal.getsignal(signal.SIGTERM)
        self._restored = Generators().state_dict() if found else None
        if found:
            self._resume_from(trainer, found[-1])
        self._wrap_loops(trainer)

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._take_back_sigterm()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._take_back_sigterm()
        total = trainer.estimated_stepping_batches
        self._total = int(total) if math.isfinite(total) and total > 0 else None
        self._global_step = trainer.global_step
        if self._restored and not trainer.fit_loop.restarted_mid_epoch:
            _go_on_as_if_never_stopped(trainer)
        if self._run is not None:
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

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._leave(None)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._leave(None)  # with no step left to make, there was no on_train_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._leave(exception)

    def _wrap_loops(self, trainer: Trainer) -> None:
        """No event comes after all of a step: the other callbacks, the validation and the schedulers."""
        epochs, batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
        start_epoch, end_batch, end_epoch = (
            batches.on_run_start,
            batches.on_advance_end,
            epochs.on_advance_end,
        )

        def on_epoch_start(fetcher: Any) -> None:
            self._position_data(trainer, fetcher)
            start_epoch(fetcher)
            _go_on_as_if_never_stopped(trainer)

        def on_batch_end(fetcher: Any) -> None:
            end_batch(fetcher)
            if not trainer.is_last_batch:  # resumed from there, Lightning would skip the epoch's end
                self._end_step(trainer)

        def on_epoch_end() -> None:
            end_epoch()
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

    def _take_back_sigterm(self) -> None:
        """Lightning's handler would exit with 0, and with no checkpoint."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._sigterm)

    def _position_data(self, trainer: Trainer, fetcher: Any) -> None:
        """Lightning resumes an epoch with its first batch again, unless the loader keeps its own state."""
        first, restored = self._first_epoch, self._restored
        self._first_epoch, self._restored = False, None
        done = trainer.fit_loop.epoch_loop.batch_progress.current.ready if restored else 0
        stateful = all(hasattr(loader, "load_state_dict") for loader in fetcher.combined_loader.flattened)
        if done and not stateful:
            Generators().load_state_dict(self._epoch_start.generators)
            iter(fetcher)
            with activity("skipping the batches already trained on"):
                for _ in range(done):
                    next(fetcher, None)
                    alive()
            fetcher.fetched -= done  # Lightning adds them next
        if restored:
            Generators().load_state_dict(restored)
        if not done:
            self._epoch_start.generators = Generators().state_dict()
            # Lightning made its first iterator earlier, from generators that nobody kept.
            if first and not restored and not stateful:
                iter(fetcher)


def _go_on_as_if_never_stopped(trainer: Trainer) -> None:
    """Loops that know of a restart skip validations and schedulers, and may count an empty epoch."""
    epochs = trainer.fit_loop
    if states := epochs._combined_loader_states_to_load:  # which Lightning leaves unread between epochs
        assert epochs._combined_loader is not None and epochs._data_fetcher is not None
        epochs._combined_loader._load_state_dicts(states)
        iter(epochs._data_fetcher)
        states.clear()
    for loop in (epochs, epochs.epoch_loop, epochs.epoch_loop.val_loop):
        loop.on_iteration_done()
