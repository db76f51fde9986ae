"""Helps `Trainer` back to its place in the data, which it works out from the step alone."""

import functools
import math
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from drawbar.run.generators import Generators
from drawbar.signs import alive

_FOLDER = "epoch-start"  # checkpoints of earlier releases have none
# By accelerate: where a rank reads the data itself, and where rank 0 hands it out.
_CALLED_FOR_EACH_BATCH = ("_update_state_dict", "_fetch_batches")
_LOST_PLACE = "Trainer does not find its place in data of no length after the first epoch: batches may repeat"
_MOVED = (
    "an epoch has another number of steps now, so Trainer goes on at epoch {now:.2f} and not {saved:.2f}, "
    "and ends at step {last}. If the job was resized, keep the global batch, as by working out "
    "gradient_accumulation_steps from WORLD_SIZE, and no data is repeated or skipped"
)


def has_grown(restored: Path, args: TrainingArguments) -> bool:
    """Trainer would restore the generators of some ranks alone, and they would disagree on the order."""
    return len(list(restored.glob("rng_state*.pth"))) < int(args.world_size)


class EpochStart:
    """The generators as the epoch began. Samplers such as `group_by_length` draw its order from them."""

    def __init__(self, trainer: Any, restored: Path | None) -> None:
        self._trainer, self._restored = trainer, restored and restored / _FOLDER
        self._generators = Generators().state_dict()

    def begin_epoch(self) -> None:
        restored, self._restored = self._restored, None
        if restored and restored.exists():
            self._trainer._load_rng_state(str(restored))
        self._generators = Generators().state_dict()

    def save(self, folder: Path) -> None:
        now = Generators().state_dict()
        try:
            if (self._trainer.state.epoch or 0) % 1:
                Generators().load_state_dict(self._generators)
            self._trainer._save_rng_state(str(folder / _FOLDER))
        finally:
            Generators().load_state_dict(now)


def resumed_loader(
    skip: Callable[..., Any], state: TrainerState, loader: Any, *rest: Any, **named: Any
) -> Any:
    if has_length(loader) and hasattr(loader, "set_epoch"):
        loader.set_epoch(int(state.epoch or 0))  # through the skipping loader, it misses some samplers
    skipping = skip(loader, *rest, **named)
    # A stream is read again up to its place, which can take hours.
    for name in _CALLED_FOR_EACH_BATCH:
        if method := getattr(skipping, name, None):
            setattr(skipping, name, functools.partial(_with_a_sign_of_life, weakref.WeakMethod(method)))
    return skipping


def _with_a_sign_of_life(weak_method: Callable[[], Any], *arguments: Any) -> Any:
    """A strong reference would keep the loader's workers after its epoch."""
    alive()
    return weak_method()(*arguments)


def lost_place(loader: Any, args: TrainingArguments, state: TrainerState) -> str | None:
    saved = state.epoch or 0
    if not has_length(loader):
        return _LOST_PLACE if saved > 1 else None
    steps = max(1, math.ceil(len(loader) / args.gradient_accumulation_steps))
    if args.ignore_data_skip or abs(saved * steps - state.global_step) < 1:
        return None
    return _MOVED.format(now=state.global_step / steps, saved=saved, last=state.max_steps)
