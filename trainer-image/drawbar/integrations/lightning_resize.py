"""Keeps a Lightning job's place in its epoch when the number of ranks changes."""

import math
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DistributedSampler

from drawbar.integrations.lightning_data import samplers_of


def epoch_shape(trainer: Trainer) -> dict[str, Any]:
    return {"ranks": trainer.world_size, "batches": trainer.num_training_batches}


def drop_unfit_states(trainer: Trainer) -> bool:
    """torchdata counts one rank's rows, which is elsewhere in the data now, or past its end."""
    if unfit := all(map(_counts_one_ranks_rows, _stateful_loaders(trainer))):
        trainer.fit_loop._combined_loader_states_to_load = []
    return unfit


def keeps_its_batch_number(trainer: Trainer) -> bool:
    """As torchdata's loader does if it gets its state back."""
    return any(map(_is_torchdatas, _stateful_loaders(trainer)))


def _stateful_loaders(trainer: Trainer) -> list[Any]:
    loaders = trainer.fit_loop._combined_loader
    assert loaders is not None
    return [each for each in loaders.flattened if hasattr(each, "load_state_dict")]


def _is_torchdatas(part: Any) -> bool:
    return type(part).__module__.startswith("torchdata.")


def _counts_one_ranks_rows(loader: Any) -> bool:
    """Others may know how to go on at another size."""
    shared_out = [each for each in samplers_of(loader) if isinstance(each, DistributedSampler)]
    return bool(shared_out) and all(
        _is_torchdatas(part) or not hasattr(part, "load_state_dict") for part in (loader, *shared_out)
    )


def move_to_same_rows(trainer: Trainer, batches_before: float) -> None:
    """Rounds down to a whole step, so some rows may come twice, and none is skipped."""
    if not all(0 < count < math.inf for count in (batches_before, trainer.num_training_batches)):
        return
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    done = int(progress.ready * trainer.num_training_batches // batches_before)
    done -= done % trainer.accumulate_grad_batches
    progress.ready = progress.started = progress.processed = progress.completed = done
