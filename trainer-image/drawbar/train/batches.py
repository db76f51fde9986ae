"""Cuts the corpus into the batches of a step. Their order depends on the seed alone."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from drawbar import FatalError
from drawbar.train.corpus import Corpus
from drawbar.train.schedule import draw, passes, shuffled, spread
from drawbar_api.train import Train

IGNORED = -100  # a target that takes no part in the loss

T = TypeVar("T")
Span = tuple[int, int]  # of the corpus's tokens: a sequence's inputs and one more, the last target


@dataclass(frozen=True)
class Pass:
    """The inputs and the targets of one forward pass."""

    inputs: torch.Tensor
    targets: torch.Tensor
    counted: int  # targets that are not ignored


@dataclass(frozen=True)
class Batch:
    """One rank's part of a global batch."""

    passes: list[Pass]
    tokens: int  # this rank's inputs, without padding
    global_counted: int


class Batches:
    """`shift` is how many more sequences the earlier steps took than they would at this `globalBatch`."""

    def __init__(self, corpus: Corpus, spec: Train, rank: int, world_size: int) -> None:
        self._corpus, self._spec, self._rank, self._world_size = corpus, spec, rank, world_size
        self.shift = 0
        length = spec.sequence_length
        # Text is counted in tokens here, and chat in conversations.
        self._size = len(corpus.tokens) if corpus.starts is None else len(corpus.starts) - 1
        held_out = min(round(self._size * spec.data.validation_fraction), self._size - 1)
        self._split = self._size - held_out
        if corpus.starts is not None:
            self.per_epoch, self._held_out = self._split, held_out
        elif self._split > length:
            # One sequence is spared, so that each epoch can cut the text at other places.
            self.per_epoch = max(1, self._split // length - 1)
            self._held_out = max(0, -(-(held_out - 1) // length))
        else:
            raise FatalError(
                "TooLittleData",
                f"the data leaves {self._split} tokens to train on, and one sequence takes {length + 1}: "
                "lower train.sequenceLength",
            )

    @property
    def summary(self) -> str:
        unit = "tokens" if self._corpus.starts is None else "conversations"
        epochs = max(0, self._taken_before(self._spec.steps)) / self.per_epoch
        return f"{self._size - self._split:,} of {self._size:,} {unit} are held out; {epochs:,.2f} epochs"

    def training(self, step: int) -> Batch:
        positions = range(self._taken_before(step), self._taken_before(step + 1))
        return self._batch([self._training_span(position) for position in positions])

    def validation(self) -> Iterator[Batch]:
        """The same sequences each time, spread over the held-out part."""
        size = self._spec.global_batch
        chosen = spread(self._held_out, self._spec.validation.batches * size)
        for start in range(0, len(chosen), size):
            yield self._batch([self._validation_span(index) for index in chosen[start : start + size]])

    def _taken_before(self, step: int) -> int:
        return step * self._spec.global_batch + self.shift

    def _training_span(self, position: int) -> Span:
        epoch, position = divmod(position, self.per_epoch)
        seed, length = self._spec.seed, self._spec.sequence_length
        index = shuffled(position, self.per_epoch, seed, epoch)
        if (starts := self._corpus.starts) is not None:
            return int(starts[index]), int(starts[index + 1])
        start = index * length + draw(seed, epoch) % (self._split - self.per_epoch * length)
        return start, start + length + 1

    def _validation_span(self, index: int) -> Span:
        if (starts := self._corpus.starts) is not None:
            return int(starts[self._split + index]), int(starts[self._split + index + 1])
        start = self._split + index * self._spec.sequence_length
        return start, min(start + self._spec.sequence_length + 1, self._size)

    def _batch(self, spans: list[Span]) -> Batch:
        mine = passes(spans, self._rank, self._world_size, self._spec.micro_batch)
        tokens = sum(end - start - 1 for part in mine for start, end in part)
        return Batch([self._pass(part) for part in mine], tokens, sum(map(self._counted, spans)))

    def _counted(self, span: Span) -> int:
        start, end = span
        learned = self._corpus.learned
        return end - start - 1 if learned is None else int(np.count_nonzero(learned[start + 1 : end]))

    def _pass(self, spans: Sequence[Span]) -> Pass:
        """Padded on the right, where a causal model never looks. With no spans it is padding alone."""
        shape = (len(spans) or 1, max((end - start - 1 for start, end in spans), default=2))
        inputs, targets = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64)
        for row, (start, end) in enumerate(spans):
            tokens, length = self._corpus.tokens[start:end], end - start - 1
            inputs[row, :length], targets[row, :length] = tokens[:-1], tokens[1:]
            if (learned := self._corpus.learned) is not None:
                targets[row, :length][~learned[start + 1 : end]] = IGNORED
        return Pass(torch.from_numpy(inputs), torch.from_numpy(targets), int((targets != IGNORED).sum()))


def prefetched(make: Callable[[int], T], steps: range, ahead: int = 8) -> Iterator[T]:
    """`make(step)` for each step. A thread makes the next few, so that slow storage does not stall a step."""

    def several(start: int) -> list[T]:
        return [make(step) for step in steps[start : start + ahead]]

    with ThreadPoolExecutor(1, "prefetch") as thread:
        coming = thread.submit(several, 0)
        for start in range(ahead, len(steps) + ahead, ahead):
            ready, coming = coming.result(), thread.submit(several, start)
            yield from ready
