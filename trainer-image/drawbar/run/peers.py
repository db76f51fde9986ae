"""The ranks of a run, on a gloo group of their own so that nothing here touches the training stream."""

import contextlib
import datetime
import os
import sys
import uuid
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

T = TypeVar("T")

# A slow save must not trip a timeout. A dead peer is noticed at once, and agents judge hangs.
_TIMEOUT = datetime.timedelta(hours=6)
_OURS = "drawbar"


class Peers:
    """The methods that talk are collective, and none may be called while a save is in flight."""

    def __init__(self) -> None:
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self.group: Any = None
        if self.size > 1:
            self.group = dist.new_group(backend="gloo", timeout=_TIMEOUT, group_desc=_OURS)
        self._entered = 0

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.group is not None:
            self._entered += 1
            dist.all_gather_object(values, value, group=self.group)
        return values

    def on_leader(self, function: Callable[[], T]) -> T:
        """Calls `function` on rank 0. Every rank gets what it returns or raises."""
        if self.group is None:
            return function()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [(function(), None)]
            except Exception as error:
                outcome = [(None, error)]
        own = outcome[0]
        self._entered += 1
        dist.broadcast_object_list(outcome, group=self.group, group_src=0)
        result, failure = own or outcome[0]
        if failure is not None:
            raise failure
        return cast(T, result)

    def collectives_entered(self) -> int | None:
        """Over all of this rank's groups, by counters that torch does not promise to keep."""
        try:
            groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
            # Those counters include a save's messages, of which rank 0 sends far more than the others.
            theirs = [group._get_sequence_number_for_group() for group in groups if group.group_desc != _OURS]
        except (AttributeError, RuntimeError):
            return None
        return self._entered + sum(theirs) if groups else None

    def open_store(self) -> Store:
        """A connection of its own, since the training thread may block on the default one."""
        # torchrun's store outlives a restart of the ranks, and so would the keys.
        prefix = self.on_leader(lambda: f"drawbar/{uuid.uuid4().hex}")
        return PrefixStore(prefix, self.group.get_group_store().clone())

    def say(self, message: str) -> None:
        if self.rank == 0:
            with contextlib.suppress(OSError, ValueError):  # the log may be on the disk that is full
                sys.stderr.write(f"drawbar: {message}\n")
                sys.stderr.flush()

    def close(self) -> None:
        """Ends gloo's threads, if nothing else holds the group.

        They free a collective's tensors after it has returned. If Python is exiting by then, that aborts.
        """
        if self.group is not None:
            with contextlib.suppress(ValueError):  # the script has destroyed all groups
                dist.destroy_process_group(self.group)
            self.group = None
