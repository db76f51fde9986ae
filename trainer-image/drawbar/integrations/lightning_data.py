"""Puts Lightning's training data and epoch back where a checkpoint left them."""

from typing import Any

import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import Trainer

from drawbar.run.generators import Generators
from drawbar.signs import activity, alive

_OWN_AT_START, _OWN_NOW = "loaders", "loaders_now"  # checkpoints of earlier releases have neither


class DataPosition:
    """Its state is the generators as the epoch began, which decide its shuffle, and the loaders' own."""

    def __init__(self) -> None:
        self._at_start = Generators().state_dict()
        self._own: list[torch.Generator] = []
        self._restored: dict[str, Any] | None = None
        self._first_epoch, self._resized = True, False

    def state_dict(self) -> dict[str, Any]:
        return self._at_start | {_OWN_NOW: self._own_states()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._at_start = state

    def note_restored(self) -> None:
        """Before Lightning's own start draws from the generators."""
        self._restored = Generators().state_dict() | {_OWN_AT_START: self._at_start.get(_OWN_NOW, [])}

    def note_resized(self) -> None:
        """The loaders have no state of their own that still fits."""
        self._resized = True

    def begin_epoch(self, trainer: Trainer, fetcher: Any) -> None:
        """Lightning resumes an epoch with its first batch again, unless the loader keeps its own state."""
        first, restored, resized = self._first_epoch, self._restored, self._resized
        self._first_epoch, self._restored, self._resized = False, None, False
        done = trainer.fit_loop.epoch_loop.batch_progress.current.ready if restored else 0
        loaders = fetcher.combined_loader.flattened
        stateful = all(hasattr(loader, "load_state_dict") for loader in loaders)
        self._own = [] if stateful else [each for loader in loaders for each in _generators_of(loader)]
        if resized or (done and not stateful):
            self._set(self._at_start)
            iter(fetcher)
            with activity("skipping the batches already trained on"):
                for _ in range(done):
                    next(fetcher, None)
                    alive()
            fetcher.fetched -= done  # Lightning adds them next
        if restored:
            self._set(restored)
        if not done and not resized:
            self._at_start = Generators().state_dict() | {_OWN_AT_START: self._own_states()}
            # Lightning made its first iterator earlier, from generators that nobody kept.
            if first and not restored and not stateful:
                iter(fetcher)

    def _own_states(self) -> list[bytes]:
        return [each.get_state().numpy().tobytes() for each in self._own]

    def _set(self, state: dict[str, Any]) -> None:
        Generators().load_state_dict(state)
        for generator, saved in zip(self._own, state.get(_OWN_AT_START, ()), strict=False):
            generator.set_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8))


def samplers_of(loader: Any) -> list[Any]:
    return [getattr(each, "sampler", None) for each in (loader, getattr(loader, "batch_sampler", None))]


def _generators_of(loader: Any) -> list[torch.Generator]:
    batches, samplers = getattr(loader, "batch_sampler", None), samplers_of(loader)
    wrappers: list[Any] = [each for each in samplers if isinstance(each, DistributedSamplerWrapper)]
    samplers += [each.dataset._sampler for each in wrappers]
    found = (getattr(part, "generator", None) for part in (loader, batches, *samplers))
    return list(dict.fromkeys(each for each in found if isinstance(each, torch.Generator)))


def go_on_as_if_never_stopped(trainer: Trainer) -> None:
    """Loops that know of a restart skip validations and schedulers, and may count an empty epoch."""
    epochs = trainer.fit_loop
    if states := epochs._combined_loader_states_to_load:  # which Lightning leaves unread between epochs
        assert epochs._combined_loader is not None and epochs._data_fetcher is not None
        epochs._combined_loader._load_state_dicts(states)
        iter(epochs._data_fetcher)
        states.clear()
    for loop in (epochs, epochs.epoch_loop, epochs.epoch_loop.val_loop):
        loop.on_iteration_done()


def reopen_epoch(checkpoint: dict[str, Any]) -> None:
    """Lightning counts an epoch that was cut short as done, so a job given more steps would drop its rest."""
    checkpoint["epoch"] -= 1
    for counts in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
        counts["processed"] -= 1
        counts["completed"] -= 1


def close_epoch(trainer: Trainer) -> None:
    progress = trainer.fit_loop.epoch_progress
    if progress.current.completed < progress.current.ready:
        progress.increment_processed()
        progress.increment_completed()
