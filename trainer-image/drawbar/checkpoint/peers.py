"""How ranks agree: each reports to rank 0, which answers each. A failure anywhere reaches them all.

Messages are JSON over a gloo group of their own, so they never mix with the training's collectives.
"""

import datetime
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist

from drawbar.checkpoint import messages
from drawbar.checkpoint.errors import CheckpointError, Damaged, RankLost, StorageError, as_checkpoint_error

T = TypeVar("T")

# A rank that has finished waits this long for the slowest. A rank that dies is noticed without it.
_TIMEOUT = datetime.timedelta(hours=6)


def default_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


class Peers:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.rank = group.rank() if group else 0
        self.size = group.size() if group else 1
        self.call = ""  # what this rank is doing, such as "a save"
        self._left_by = ""

    @classmethod
    def of_all_ranks(cls) -> "Peers":
        world = default_group()
        if world is None or world.size() == 1:
            return cls(None)
        try:
            return cls(dist.new_group(backend="gloo", timeout=_TIMEOUT, group_desc="drawbar"))
        except RuntimeError as error:
            raise RankLost(f"the ranks could not meet: {error}") from error

    def agree(self, work: Callable[[], T]) -> T:
        """Runs `work` here, and returns its result only if it succeeded on every rank."""
        results: list[T] = []
        self.decide(lambda: results.append(work()), lambda reports: reports)
        return results[0]

    def decide(self, report: Callable[[], Any], answer: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """Calls `report` on each rank, then `answer` on rank 0. Returns this rank's answer."""
        if self._left_by:
            raise CheckpointError(
                f"this rank left an earlier save or load by {self._left_by}, so the ranks are out of step"
            )
        try:
            return self._decide(report, answer)
        except BaseException as error:
            # They are not told, as that could block an exit: they may be in a collective of the caller's.
            if self.size > 1 and not isinstance(error, Exception):
                self._left_by = type(error).__name__
            raise

    def _decide(self, report: Callable[[], Any], answer: Callable[[list[Any]], Sequence[Any]]) -> Any:
        own_error = None
        try:
            message = json.dumps({"value": report(), "call": self.call})
        except Exception as error:
            own_error = as_checkpoint_error(error)
            message = json.dumps({"error": _describe(own_error, self.rank)})
        reports = [json.loads(text) for text in self._gather(message)]

        answers = []
        if failures := [entry["error"] for entry in reports if "error" in entry]:
            # A checkpoint is called damaged only if nothing else went wrong that could explain it.
            order = {_class_name(RankLost): -1, _class_name(Damaged): 1}
            chosen = min(failures, key=lambda failure: order.get(failure["class"], 0))
            answers = [json.dumps({"error": chosen})] * self.size
        elif self.rank == 0:
            try:
                _require_one_call([entry["call"] for entry in reports])
                answers = [json.dumps({"value": value}) for value in answer([e["value"] for e in reports])]
            except Exception as error:
                own_error = as_checkpoint_error(error)
                answers = [json.dumps({"error": _describe(own_error, 0)})] * self.size

        reply = json.loads(self._scatter(answers))
        if "error" not in reply:
            return reply["value"]
        if own_error and reply["error"] == _describe(own_error, self.rank):
            raise own_error
        raise _rebuild(reply["error"]) from own_error

    def _gather(self, text: str) -> list[str]:
        """Rank 0 hears every rank that lives, so none is still writing when it clears up after a failure."""
        if self.group is None:
            return [text]
        if self.rank:
            messages.send(self.group, 0, text)()
            return []
        texts = [text]
        for receive in [messages.expect(self.group, rank) for rank in range(1, self.size)]:
            try:
                texts.append(receive())
            except RankLost as error:
                texts.append(json.dumps({"error": _describe(error, 0)}))
        return texts

    def _scatter(self, texts: list[str]) -> str:
        if self.group is None:
            return texts[0]
        if self.rank:
            return messages.expect(self.group, 0)()
        for finish in [messages.send(self.group, rank, texts[rank]) for rank in range(1, self.size)]:
            # The answer stands for the others. The next exchange will miss this rank.
            with suppress(RankLost):
                finish()
        return texts[0]


def _require_one_call(calls: list[str]) -> None:
    for rank, call in enumerate(calls):
        if call != calls[0]:
            raise CheckpointError(
                f"rank 0 is in {calls[0]} and rank {rank} in {call}: all ranks must make the same calls "
                "in the same order, unless they pass alone=True"
            )


def _describe(error: CheckpointError, rank: int) -> dict[str, Any]:
    errno = getattr(error, "errno", None)
    return {"class": _class_name(type(error)), "message": str(error), "errno": errno, "rank": rank}


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _family(kind: type[CheckpointError]) -> Iterator[type[CheckpointError]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


def _rebuild(failure: dict[str, Any]) -> CheckpointError:
    kinds = {_class_name(kind): kind for kind in _family(CheckpointError)}
    error = kinds.get(failure["class"], CheckpointError)(f"rank {failure['rank']}: {failure['message']}")
    if isinstance(error, StorageError):
        error.errno = failure["errno"]
    return error
