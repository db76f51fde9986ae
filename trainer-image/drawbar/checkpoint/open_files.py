"""Lets lanes read from thousands of files, with only a few of them open at a time."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Source(Protocol):
    def read(self, memory: Any, size: int, offset: int) -> None: ...


@dataclass
class _Entry:
    weight_left: int
    source: Source | None = None
    closer: ExitStack = field(default_factory=ExitStack)
    # One for each file, as opening can be slow and must not hold up the others.
    lock: threading.Lock = field(default_factory=threading.Lock)


class OpenFiles(Generic[Key]):
    """Keeps each file open from its first transfer to its last.

    `transfers` has its key once for each. If they are yet to be cut, it is a `Counter` of the bytes to be
    read, and each transfer gives its size as its `weight`.
    """

    def __init__(
        self, transfers: Iterable[Key], opened: Callable[[Key], AbstractContextManager[Source]]
    ) -> None:
        self._opened = opened
        self._entries = {key: _Entry(count) for key, count in Counter(transfers).items()}

    def read(self, key: Key, memory: Any, size: int, offset: int, weight: int = 1) -> None:
        entry = self._entries[key]
        with entry.lock:
            source = entry.source = entry.source or entry.closer.enter_context(self._opened(key))
        source.read(memory, size, offset)
        with entry.lock:
            entry.weight_left -= weight
            if not entry.weight_left:
                entry.closer.close()

    def close(self) -> None:
        for entry in self._entries.values():
            entry.closer.close()
