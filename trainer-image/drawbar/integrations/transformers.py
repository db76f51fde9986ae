"""Drawbar for Hugging Face's `Trainer`, which goes on writing and reading its own checkpoints."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import (
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers.trainer_utils import SaveStrategy, get_last_checkpoint

from drawbar.integrations.stages import is_later_stage
from drawbar.integrations.transformers_data import EpochStart, has_grown, lost_place, resumed_loader
from drawbar.integrations.transformers_state import (
    lost_its_best,
    out_of_patience,
    restore_callbacks,
    unsaved_parts,
)
from drawbar.run import Run
from drawbar.signs import FatalError, alive


class DrawbarCallback(TrainerCallback):
    """`Trainer(..., callbacks=[DrawbarCallback()])`, or `trainer.add_callback(DrawbarCallback(trainer))`.

    `options` are those of `drawbar.Run`, such as `directory` and `every_steps`.
    """

    def __init__(self, trainer: Trainer | None = None, **options: Any) -> None:
        self._options = options
        self._trainer: Any = None  # the last whose training was saved
        self._in_train = False
        self._run: Run | None = None
        self._changes = contextlib.ExitStack()
        self._tokens = 0
        self._stepped = self._epoch_ended = False
        if trainer is not None:
            self._adopt(trainer)

    def on_init_end(self, *_: Any, **__: Any) -> None:
        # No event hands over the trainer, and none comes before it chooses what to resume from.
        frame = inspect.currentframe()
        while frame is not None:
            if isinstance(caller := frame.f_locals.get("self"), Trainer):
                self._adopt(caller)
                return
            frame = frame.f_back

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if not self._in_train:
            raise FatalError(
                "BadScript", "add_callback needs the trainer: trainer.add_callback(DrawbarCallback(trainer))"
            )
        if self._run is None:
            return
        self._run._watch(self._trainer.model_wrapped)
        self._tokens = state.num_input_tokens_seen
        for part in unsaved_parts(self._trainer) if self._run.directory else ():
            warnings.warn(part, stacklevel=1)
        if skip := getattr(self._trainer, "get_resumed_dataloader", None):
            resumed = functools.partial(resumed_loader, skip, state)
            self._changes.enter_context(_replaced(self._trainer, get_resumed_dataloader=resumed))
        if self._run.restored_own:
            restore_callbacks(self._trainer)
            # Ranks that disagreed on it would wait for each other in Trainer's next save.
            if self._run._peers.on_leader(lambda: lost_its_best(self._trainer, self._start)):
                state.best_metric = state.best_global_step = None
            # The first attempt made it, and another would count against early stopping.
            self._changes.enter_context(_replaced(args, eval_on_start=False))
            if lost := lost_place(self._trainer.callback_handler.train_dataloader, args, state):
                warnings.warn(lost, stacklevel=1)
        stopped_early = self._run.restored_own and out_of_patience(self._trainer.callback_handler.callbacks)
        if stopped_early or state.global_step >= state.max_steps:
            # A Trainer that resumes from its last step would make one more.
            self._changes.enter_context(_replaced(self._trainer, _run_epoch=lambda *_, **__: None))
            control.should_training_stop = True

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self._run is not None:
            self._epoch_start.begin_epoch()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._stepped, self._epoch_ended = True, False

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._epoch_ended = True

    def on_log(self, *_: Any, logs: dict[str, Any] | None = None, **__: Any) -> None:
        if self._run is not None and logs:
            self._run.report(loss=logs.get("loss"), validation_loss=logs.get("eval_loss"))

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        alive()

    def _adopt(self, trainer: Any) -> None:
        trainer.train = functools.partial(self._train, trainer, trainer.train)

    def _train(
        self,
        trainer: Trainer,
        train: Callable[..., Any],
        resume_from_checkpoint: Any = None,
        *rest: Any,
        **named: Any,
    ) -> Any:
        trial = rest[0] if rest else named.get("trial")
        goes_on = trainer is self._trainer and resume_from_checkpoint  # any other call starts at step 0
        with _replaced(self, _in_train=True):
            if trial is not None or (not goes_on and is_later_stage()):
                return train(resume_from_checkpoint, *rest, **named)
            self._trainer = trainer
            return self._train_in_a_run(lambda start: train(start, *rest, **named), resume_from_checkpoint)

    def _train_in_a_run(self, train: Callable[[Any], Any], start: Any) -> Any:
        trainer = self._trainer
        found: list[Path] = []
        after_step = functools.partial(self._after_step, trainer._maybe_log_save_evaluate)
        with self._changes as changes:
            run = changes.enter_context(Run(save=self._save, load=found.append, **self._options))
            self._epoch_start = EpochStart(trainer, found[-1] if found else None)
            changes.enter_context(_replaced(self, _run=run))
            changes.enter_context(_replaced(trainer, _maybe_log_save_evaluate=after_step))
            changes.enter_context(
                _replaced(trainer, _load_best_model=functools.partial(self._finish, trainer._load_best_model))
            )
            if found:
                if not (start := get_last_checkpoint(str(found[-1]))):
                    raise FatalError("CheckpointMismatch", f"{found[-1]} was not written by a Trainer")
                self._start = Path(start)
                if has_grown(self._start, trainer.args):
                    changes.enter_context(_replaced(trainer, _load_rng_state=lambda _: None))
            return train(start)

    def _finish(self, load_best_model: Callable[[], None]) -> None:
        """The last checkpoint is of the last step's weights, not of the best ones."""
        self._changes.close()
        load_best_model()

    def _after_step(self, log_save_evaluate: Callable[..., None], *rest: Any, **named: Any) -> None:
        """Not `on_step_end`, where a stop would skip the step's logging and evaluation."""
        log_save_evaluate(*rest, **named)
        state, run = self._trainer.state, self._run
        # An epoch's own evaluation and save come in a second call, and a resume would skip them.
        more_to_come = not self._epoch_ended and _ends_epoch(state, self._trainer.control)
        if run is not None and self._stepped and not more_to_come:
            self._stepped = False
            if seen := state.num_input_tokens_seen - self._tokens:
                run.report(tokens=seen / self._trainer.args.world_size)
                self._tokens += seen
            run.step(state.max_steps)

    def _save(self, folder: Path) -> None:
        trainer = self._trainer
        with _replaced(
            trainer.args,
            output_dir=str(folder),
            push_to_hub=False,
            save_only_model=False,
            save_strategy=SaveStrategy.NO,  # or this folder could be recorded as the best checkpoint
        ):
            trainer._save_checkpoint(trainer.model_wrapped, None)
        self._epoch_start.save(folder)


def _ends_epoch(state: TrainerState, control: TrainerControl) -> bool:
    return control.should_training_stop or control.should_epoch_stop or (state.epoch or 0) % 1 == 0


@contextlib.contextmanager
def _replaced(target: object, **values: Any) -> Iterator[None]:
    before = {name: getattr(target, name, None) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        vars(target).update(before)
