"""Plain Python values as JSON, with no pickle.

JSON's own values stand for themselves. Anything else is an object with a single key, which names its type.
"""

import base64
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping, MutableSequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from drawbar.checkpoint.errors import UnsupportedState

KeyPath = tuple[Any, ...]

# Longer bytes and arrays go into a shard, not into the JSON.
_LONGEST_INLINE = 4096
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {"float": float, "complex": complex, "path": Path}


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


class StoredTensor(NamedTuple):
    name: str
    was_on_gpu: bool


class StoredBytes(NamedTuple):
    """Bytes that lie in a shard, and how to make the value from them."""

    name: str
    build: Callable[[Any], Any]


class Encoder:
    """Subclasses say what becomes of tensors, long bytes and other objects."""

    def other(self, value: Any, path: KeyPath) -> Any:
        raise UnsupportedState(
            f"{dotted(path)} is of type {type(value).__name__}, which a checkpoint cannot hold: "
            "convert it to plain values, or give it state_dict and load_state_dict"
        )

    def store_bytes(self, data: np.ndarray[Any, Any], path: KeyPath) -> str:
        raise UnsupportedState(f"{dotted(path)} has a key that is too long")

    def encode(self, value: Any, path: KeyPath) -> Any:
        if isinstance(value, torch.Tensor) or is_stateful(value):
            return self.other(value, path)
        if isinstance(value, np.ndarray | np.generic):
            return self._numpy(value, path)
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": repr(value)}
        if value is None or isinstance(value, int | str):
            return value
        if isinstance(value, Mapping):
            return self.mapping(value, path)
        if isinstance(value, list | tuple | deque):
            items = [self.encode(item, (*path, index)) for index, item in enumerate(value)]
            if isinstance(value, deque):
                return {"deque": [items, value.maxlen]}
            if isinstance(value, tuple):
                return {"size" if isinstance(value, torch.Size) else "tuple": items}
            return items
        if isinstance(value, set | frozenset):
            # Sorted, so that equal sets are equal JSON on every rank.
            members = sorted((_KEYS.encode(member, path) for member in value), key=repr)
            return {"set" if isinstance(value, set) else "frozenset": members}
        if isinstance(value, bytes | bytearray):
            tag = "bytes" if isinstance(value, bytes) else "bytearray"
            return {tag: self._data(np.frombuffer(value, np.uint8), path)}
        for tag, kind in (("complex", complex), ("path", PurePath), ("device", torch.device)):
            if isinstance(value, kind):
                return {tag: str(value)}
        if isinstance(value, torch.dtype):
            return {"dtype": dtype_name(value)}
        if isinstance(value, MutableSequence):
            # Such as OmegaConf's. A load replaces it, so it may hold no tensor, which would not be filled.
            return _KEYS.encode(list(value), path)
        return self.other(value, path)

    def mapping(self, value: Mapping[Any, Any], path: KeyPath) -> Any:
        tag = next((tag for tag, kind in _MAPPINGS.items() if type(value) is kind), "dict")
        pairs = [[_KEYS.encode(key, path), self.encode(item, (*path, key))] for key, item in value.items()]
        return {tag: pairs}

    def _numpy(self, value: Any, path: KeyPath) -> Any:
        if value.dtype.kind in "OVT" or not value.dtype.itemsize or isinstance(value, np.ma.MaskedArray):
            return self.other(value, path)
        data = self._data(np.ascontiguousarray(value).reshape(-1).view(np.uint8), path)
        tag = "array" if isinstance(value, np.ndarray) else "numpy_scalar"
        return {tag: [value.dtype.str, list(value.shape), data]}

    def _data(self, data: np.ndarray[Any, Any], path: KeyPath) -> Any:
        if len(data) > _LONGEST_INLINE:
            return {"tensor": self.store_bytes(data, path)}
        return base64.b64encode(data.tobytes()).decode()


_KEYS = Encoder()


def is_stateful(value: Any) -> bool:
    owner = type(value) if isinstance(value, dict) else value  # an attribute dict answers to any name
    return hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def decode(tree: Any) -> Any:
    """The value, with `StoredTensor` and `StoredBytes` for what has yet to be read from a shard."""
    if isinstance(tree, list):
        return [decode(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((tag, content),) = tree.items()
    if tag in ("tensor", "gpu_tensor"):
        return StoredTensor(str(content), tag == "gpu_tensor")
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]({decode(key): decode(item) for key, item in content})
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]([decode(item) for item in content])
    if tag in _FROM_TEXT:
        return _FROM_TEXT[tag](content)
    if tag == "deque":
        return deque(decode(content[0]), content[1])
    if tag in ("bytes", "bytearray"):
        return _from_data(content, bytes if tag == "bytes" else bytearray)
    if tag in ("array", "numpy_scalar"):
        dtype, shape, data = content
        index = () if tag == "numpy_scalar" else ...
        return _from_data(data, lambda raw: np.frombuffer(raw, np.dtype(dtype)).reshape(shape)[index])
    if tag == "device":
        try:
            return torch.device(content)
        except RuntimeError as error:
            raise ValueError(error) from None
    if tag == "dtype" and isinstance(dtype := vars(torch).get(content), torch.dtype):
        return dtype
    raise ValueError(f"unknown kind of value {tag!r}")


def _from_data(data: Any, build: Callable[[Any], Any]) -> Any:
    if isinstance(data, dict):
        return StoredBytes(str(data["tensor"]), build)
    return build(bytearray(base64.b64decode(data, validate=True)))


def merge(trees: list[Any]) -> Any:
    """One tree for ranks that disagree: all the keys of their mappings, and otherwise the first rank's."""
    tag = next(iter(trees[0])) if isinstance(trees[0], dict) else None
    if len(trees) == 1 or tag not in _MAPPINGS:
        return trees[0]
    entries: dict[str, tuple[Any, list[Any]]] = {}
    for tree in trees:
        for key, item in tree.get(tag, []) if isinstance(tree, dict) else []:
            entries.setdefault(repr(key), (key, []))[1].append(item)
    return {tag: [[key, merge(items)] for key, items in entries.values()]}
