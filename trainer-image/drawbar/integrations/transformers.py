"""Drawbar for Hugging Face's `Trainer`, which goes on writing and reading its own checkpoints."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import SaveStrategy, get_last_checkpoint

from drawbar.run import Run
from drawbar.signs import FatalError, alive


class DrawbarCallback(TrainerCallback):
    """`Trainer(..., callbacks=[DrawbarCallback()])`, or `trainer.add_callback(DrawbarCallback(trainer))`.

    `options` are those of `drawbar.Run`, such as `directory` and `every_steps`.
    """

    def __init__(self, trainer: Trainer | None = None, **options: Any) -> None:
        self._options = options
        self._trainer: Any = None
        self._run: Run | None = None
        self._changes = contextlib.ExitStack()
        self._tokens = 0
        self._stepped = False
        if trainer is not None:
            self._adopt(trainer)

    def on_init_end(self, *_: Any, **__: Any) -> None:
        # No event hands over the trainer, and none comes before it chooses what to resume from.
        frame = inspect.currentframe()
        while frame is not None and self._trainer is None:
            if isinstance(caller := frame.f_locals.get("self"), Trainer):
                self._adopt(caller)
            frame = frame.f_back

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._run is None:
            raise FatalError(
                "BadScript", "add_callback needs the trainer: trainer.add_callback(DrawbarCallback(trainer))"
            )
        self._run._watch(self._trainer.model_wrapped)
        self._tokens = state.num_input_tokens_seen
        if state.global_step >= state.max_steps:
            # A Trainer that resumes from its last step would make one more.
            self._changes.enter_context(_replaced(self._trainer, _run_epoch=lambda *_, **__: None))
            control.should_training_stop = True

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._stepped = True

    def on_log(self, *_: Any, logs: dict[str, Any] | None = None, **__: Any) -> None:
        if self._run is not None and logs:
            self._run.report(loss=logs.get("loss"), validation_loss=logs.get("eval_loss"))

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        alive()

    def _adopt(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._trainer.train = functools.partial(self._train, trainer.train)

    def _train(
        self, train: Callable[..., Any], resume_from_checkpoint: Any = None, *rest: Any, **named: Any
    ) -> Any:
        trainer = self._trainer
        found: list[Path] = []
        after_step = functools.partial(self._after_step, trainer._maybe_log_save_evaluate)
        with self._changes as changes:
            run = changes.enter_context(Run(save=self._save, load=found.append, **self._options))
            changes.enter_context(_replaced(self, _run=run))
            changes.enter_context(_replaced(trainer, _maybe_log_save_evaluate=after_step))
            changes.enter_context(
                _replaced(trainer, _load_best_model=functools.partial(self._finish, trainer._load_best_model))
            )
            if found and not (resume_from_checkpoint := get_last_checkpoint(str(found[-1]))):
                raise FatalError("CheckpointMismatch", f"{found[-1]} was not written by a Trainer")
            return train(resume_from_checkpoint, *rest, **named)

    def _finish(self, load_best_model: Callable[[], None]) -> None:
        """The last checkpoint is of the last step's weights, not of the best ones."""
        self._changes.close()
        load_best_model()

    def _after_step(self, log_save_evaluate: Callable[..., None], *rest: Any, **named: Any) -> None:
        """Not `on_step_end`, where a stop would skip the step's logging and evaluation."""
        log_save_evaluate(*rest, **named)
        state, run = self._trainer.state, self._run
        if run is not None and self._stepped:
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


@contextlib.contextmanager
def _replaced(target: object, **values: Any) -> Iterator[None]:
    before = {name: getattr(target, name, None) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        vars(target).update(before)
