"""Spreads the tokenizing of a stream over forked processes, with the results in order."""

import enum
import functools
import gc
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from drawbar import FatalError, memory
from drawbar.agent.processes import die_with
from drawbar.cores import usable_cores

Batch = TypeVar("Batch")
Result = TypeVar("Result")

_FEWEST_BATCHES = 4  # that repay the forks
_MOST_PROCESSES = 16  # one reader feeds no more
_PROCESS_BYTES = 512 << 20


class _Gap(enum.Enum):
    """Takes a process's turn in place of a batch."""

    GAP = enum.auto()


def process_count(cores: int, free_bytes: Iterable[int]) -> int:
    return max(1, min(cores, _MOST_PROCESSES, *(free // _PROCESS_BYTES for free in free_bytes)))


def in_parallel(
    work: Callable[[Batch], Result],
    batches: Iterable[Batch],
    is_huge: Callable[[Batch], bool] = lambda _: False,
) -> Iterator[Result]:
    """Like `map`. One process does all the huge batches, so that no two take up memory at once."""
    rest = iter(batches)
    first = list(itertools.islice(rest, _FEWEST_BATCHES))
    # A daemon, such as a data loader's worker, may have no children.
    alone = len(first) < _FEWEST_BATCHES or multiprocessing.current_process().daemon
    count = 1 if alone else process_count(usable_cores(), memory.free_by_pool().values())
    batches = itertools.chain(iter(first), rest)
    if count == 1:
        return map(work, batches)
    return _in_processes(count, work, _huge_to_the_first(count, batches, is_huge))


def _huge_to_the_first(
    count: int, batches: Iterable[Batch], is_huge: Callable[[Batch], bool]
) -> Iterator[Batch | _Gap]:
    """The processes take turns.

    This one must not do the work: the loader raises a process's death wherever this one happens to be,
    and within a chat template that would pass for a refusal.
    """
    turn = 0
    for batch in batches:
        gaps = -turn % count if is_huge(batch) else 0
        yield from [_Gap.GAP] * gaps
        yield batch
        turn += gaps + 1


def _in_processes(
    count: int, work: Callable[[Batch], Result], orders: Iterable[Batch | _Gap]
) -> Iterator[Result]:
    # Unlike the standard library's pools, it reads only a little ahead, and never waits for a killed process.
    loader = DataLoader(
        _Work(work),
        sampler=orders,
        batch_size=None,
        collate_fn=lambda result: result,
        num_workers=count,
        multiprocessing_context="fork",
        worker_init_fn=functools.partial(_settle_in, os.getpid()),
        generator=torch.Generator(),  # or it draws from the job's random numbers
    )
    for result in loader:
        if isinstance(result, FatalError):
            raise result
        if result is not _Gap.GAP:
            yield result


class _Work(Dataset[Any], Generic[Batch, Result]):
    def __init__(self, work: Callable[[Batch], Result]) -> None:
        self._work = work

    def __getitem__(self, batch: Batch | _Gap) -> Result | _Gap | FatalError:
        try:
            return batch if isinstance(batch, _Gap) else self._work(batch)
        except FatalError as error:
            return error  # the loader would raise it as another kind


def _settle_in(parent: int, _: int) -> None:
    die_with(parent)  # an orphan would wait on its pipe for ever, and hold the cache's lock
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads did not survive the fork
    gc.freeze()  # a collection would copy every page that holds an inherited object
