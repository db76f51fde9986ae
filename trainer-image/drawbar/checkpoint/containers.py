"""Puts loaded values into the caller's own containers, which the caller may know by other names."""

from collections import OrderedDict, deque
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


def refill(target: Any, value: Any, *, reorder: bool = True) -> Any:
    """Not the containers inside it, which may only be on record there, like a script's arguments.

    Without `reorder`, a dict keeps the order of its keys, unless it is an `OrderedDict`.
    """
    if target is value or not _can_hold(target, value):
        return _in_type_of(target, value)
    if isinstance(target, MutableMapping):
        for key in [key for key in target if key not in value]:
            del target[key]
        for key, item in value.items():
            target[key] = item
        if reorder or isinstance(target, OrderedDict):
            _put_in_order(target, value)
        return value if type(target) is dict and type(value) is not dict else target
    if isinstance(target, np.ndarray):
        target[...] = value
    else:
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(value)
    return target


def _put_in_order(target: MutableMapping[Any, Any], keys: Iterable[Any]) -> None:
    if not isinstance(target, dict):
        return
    # Its own keys, since an enum's member or a named tuple is saved as the plain value that equals it.
    own = {key: key for key in dict.keys(target)}
    for key in (own[key] for key in keys if key in own):
        if isinstance(target, OrderedDict):
            target.move_to_end(key)
        else:  # a subclass may forbid pop
            dict.__setitem__(target, key, dict.pop(target, key))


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
