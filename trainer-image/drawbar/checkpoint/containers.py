"""Puts loaded values into the caller's own containers, which the caller may know by other names."""

from collections import deque
from collections.abc import Iterable, Mapping, MutableMapping
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np


def children(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple | deque) else ()


def is_sequence(saved: Any) -> bool:
    return type(saved) in (list, tuple, deque)


def like(saved: Any, items: list[Any]) -> Any:
    return deque(items, saved.maxlen) if isinstance(saved, deque) else type(saved)(items)


class Refiller:
    """Fills each container once: one that stands in two places cannot take the values of both."""

    def __init__(self) -> None:
        self._filled: dict[int, Any] = {}

    def __call__(self, target: Any, value: Any) -> Any:
        if target is value or id(target) in self._filled:
            return value
        if not _can_hold(target, value):
            return _in_type_of(target, value)
        self._filled[id(target)] = target
        if isinstance(target, MutableMapping):
            return self._mapping(target, value)
        if isinstance(target, np.ndarray):
            target[...] = value
        else:
            target.clear()
            (target.update if isinstance(target, set) else target.extend)(value)
        return target

    def _mapping(self, target: MutableMapping[Any, Any], value: Mapping[Any, Any]) -> Any:
        for key in [key for key in target if key not in value]:
            del target[key]
        items = {key: self(target.get(key), item) for key, item in value.items()}
        for key, item in items.items():
            target[key] = item
        return type(value)(items) if type(target) is dict and type(value) is not dict else target  # type: ignore[call-arg]


def _can_hold(target: Any, value: Any) -> bool:
    if isinstance(target, np.ndarray) and isinstance(value, np.ndarray):
        return (target.dtype, target.shape) == (value.dtype, value.shape) and target.flags.writeable
    if isinstance(target, deque) and isinstance(value, deque):
        return target.maxlen == value.maxlen
    if isinstance(target, MutableMapping):
        return isinstance(value, Mapping)
    return type(value) in (list, set, bytearray) and isinstance(target, type(value))


def _in_type_of(target: Any, value: Any) -> Any:
    """A checkpoint has only the plain value of an enum's member or a named tuple."""
    with suppress(ValueError, TypeError):  # it was saved as something else
        if isinstance(target, Enum) and type(value) is type(target.value):
            return type(target)(value)
        if isinstance(target, tuple) and type(value) is tuple and hasattr(target, "_make"):
            return target._make(value)
    return value
