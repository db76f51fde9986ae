"""What `Trainer`'s own checkpoints leave out, or get wrong when Drawbar resumes from one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint


def unsaved_parts(trainer: Any) -> Iterator[str]:
    if getattr(trainer.args, "sync_ref_model", False):
        yield "Trainer does not save the reference model, so each restart undoes sync_ref_model"
    if not trainer.is_deepspeed_enabled and (names := _trained_outside_adapters(trainer.model)):
        yield (
            f"Trainer saves only peft's adapters, so a restart may undo the training of {names[0]} "
            f"({len(names)} such weights): name their modules in modules_to_save"
        )


def _trained_outside_adapters(model: Any) -> list[str]:
    adapters = getattr(model, "peft_config", None) or {}
    saved = {*adapters, *("bias" for each in adapters.values() if getattr(each, "bias", "none") != "none")}
    trained = (name for name, weight in model.named_parameters() if weight.requires_grad)
    return [name for name in trained if saved.isdisjoint(name.split("."))] if adapters else []


def forget_a_deleted_best(trainer: Any) -> None:
    """`save_total_limit` deleted it for a later one. Its score would have that deleted too."""
    state, output = trainer.state, Path(trainer.args.output_dir)
    if state.best_global_step and state.best_model_checkpoint is None and output.is_dir():
        newest = get_last_checkpoint(str(output))
        if newest and int(newest.rpartition("-")[2]) > state.global_step:
            state.best_metric = state.best_global_step = None


def restore_callbacks(trainer: Any) -> None:
    """Their counts, in place. The script's own settings stay."""
    callbacks = trainer.callback_handler.callbacks
    for name, saved in trainer.state.stateful_callbacks.items():
        alike = [each for each in callbacks if type(each).__name__ == name]
        # Of several of one class, each save appends to a list.
        newest_first = saved[::-1] if isinstance(saved, list) else [saved]
        for callback, state in zip(reversed(alike), newest_first, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def out_of_patience(callbacks: list[TrainerCallback]) -> bool:
    return any(
        each.early_stopping_patience_counter >= max(1, each.early_stopping_patience)
        for each in callbacks
        if isinstance(each, EarlyStoppingCallback)
    )
