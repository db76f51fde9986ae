"""What `Trainer`'s own checkpoints leave out, or get wrong when Drawbar resumes from one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback, TrainerState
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
    # A PeftModel, or a model of transformers that was given an adapter. Others are saved whole.
    if not (hasattr(type(model), "peft_config") or getattr(model, "_hf_peft_config_loaded", False)):
        return []
    saved = {*model.peft_config, "adaption_prompt", "adaption_gate"}
    saved |= {"bias" for each in model.peft_config.values() if getattr(each, "bias", "none") != "none"}
    trained = (name for name, weight in model.named_parameters() if weight.requires_grad)
    return [name for name in trained if saved.isdisjoint(name.split("."))]


def lost_its_best(trainer: Any, restored: Path) -> bool:
    """`save_total_limit` has deleted it for a later one, which its score would now have deleted too."""
    best = TrainerState.load_from_json(str(restored / "trainer_state.json")).best_model_checkpoint
    if not best or Path(best).exists() or not Path(trainer.args.output_dir).is_dir():
        return False
    newest = get_last_checkpoint(trainer.args.output_dir)
    return bool(newest and int(newest.rpartition("-")[2]) > trainer.state.global_step)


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
