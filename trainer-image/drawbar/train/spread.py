"""Spreads the tokenizing of a stream over forked processes, with the results in order."""

import enum
import gc
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from drawbar import FatalError, memory
from drawbar.cores import usable_cores

Batch = TypeVar("Batch")
Result = TypeVar("Result")

_FEWEST_BATCHES = 4  # that repay the forks
_MOST_PROCESSES = 16  # one reader feeds no more
_PROCESS_BYTES = 256 << 20


class _Gap(enum.Enum):
    """Goes round through a process in place of a batch, to keep the order."""

    KEPT_BACK = enum.auto()
    EMPTY = enum.auto()


def process_count(cores: int, free_bytes: Iterable[int]) -> int:
    return max(1, min(cores, _MOST_PROCESSES, *(free // _PROCESS_BYTES for free in free_bytes)))


def in_parallel(
    work: Callable[[Batch], Result],
    batches: Iterable[Batch],
    is_huge: Callable[[Batch], bool] = lambda _: False,
) -> Iterator[Result]:
    """Like `map`. A huge batch is done in this process, so that no two take up memory at once."""
    rest = iter(batches)
    first = list(itertools.islice(rest, _FEWEST_BATCHES))
    # A daemon, such as a data loader's worker, may have no children.
    alone = len(first) < _FEWEST_BATCHES or multiprocessing.current_process().daemon
    count = 1 if alone else process_count(usable_cores(), memory.free_by_pool().values())
    batches = itertools.chain(iter(first), rest)
    return map(work, batches) if count == 1 else _in_processes(count, work, batches, is_huge)


def _in_processes(
    count: int, work: Callable[[Batch], Result], batches: Iterable[Batch], is_huge: Callable[[Batch], bool]
) -> Iterator[Result]:
    kept_back: list[Batch] = []

    def orders() -> Iterator[Batch | _Gap]:
        for batch in batches:
            if is_huge(batch):
                kept_back.append(batch)
            yield _Gap.KEPT_BACK if kept_back else batch
            while kept_back:
                yield _Gap.EMPTY

    # Unlike the standard library's pools, it reads only a little ahead, and never waits for a killed process.
    loader = DataLoader(
        _Work(work),
        sampler=orders(),
        batch_size=None,
        collate_fn=lambda result: result,
        num_workers=count,
        multiprocessing_context="fork",
        worker_init_fn=_settle_in,
        generator=torch.Generator(),  # or it draws from the job's random numbers
    )
    for result in loader:
        if isinstance(result, FatalError):
            raise result
        if result is _Gap.KEPT_BACK:
            yield work(kept_back.pop())
        elif result is not _Gap.EMPTY:
            yield result


class _Work(Dataset[Any], Generic[Batch, Result]):
    def __init__(self, work: Callable[[Batch], Result]) -> None:
        self._work = work

    def __getitem__(self, batch: Batch | _Gap) -> Result | _Gap | FatalError:
        try:
            return batch if isinstance(batch, _Gap) else self._work(batch)
        except FatalError as error:
            return error  # the loader would raise it as another kind


def _settle_in(_: int) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads did not survive the fork
    gc.freeze()  # a collection would copy every page that holds an inherited object
