"""The safetensors header of a shard: which tensors follow it, and where."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from drawbar.checkpoint.boxes import Shape
from drawbar.checkpoint.disk import ALIGNMENT
from drawbar.checkpoint.errors import UnsupportedState

LENGTH_BYTES = 8
RESERVED_NAME = "__metadata__"
# The safetensors library opens no file with a longer header.
LONGEST = 100_000_000


class Dtype(NamedTuple):
    stored_as: str
    itemsize: int


# What not every release of safetensors knows is stored as pairs of floats, or as bytes.
DTYPES = {
    "bool": Dtype("BOOL", 1),
    "bfloat16": Dtype("BF16", 2),
    **{f"float{bits}": Dtype(f"F{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"int{bits}": Dtype(f"I{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": Dtype(f"U{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"complex{bits}": Dtype(f"F{bits // 2}", bits // 8) for bits in (32, 64, 128)},
    "float8_e4m3fn": Dtype("F8_E4M3", 1),
    "float8_e5m2": Dtype("F8_E5M2", 1),
    "float8_e4m3fnuz": Dtype("U8", 1),
    "float8_e5m2fnuz": Dtype("U8", 1),
    "float8_e8m0fnu": Dtype("U8", 1),
    "float4_e2m1fn_x2": Dtype("U8", 1),
}


def size_of(dtype: str, shape: Shape) -> int:
    return math.prod(shape) * DTYPES[dtype].itemsize


def _description(dtype: str, shape: Shape, start: int) -> dict[str, Any]:
    return {
        "dtype": DTYPES[dtype].stored_as,
        "shape": [*shape, 2] if dtype.startswith("complex") else list(shape),
        "data_offsets": [start, start + size_of(dtype, shape)],
    }


@dataclass(frozen=True)
class Layout:
    header: bytes
    offsets: dict[str, int]
    size: int


def lay_out(tensors: Iterable[tuple[str, str, Shape]], metadata: dict[str, str]) -> Layout:
    """Places tensors, given as (name, dtype, shape), in a file.

    The format allows no gaps, so wide dtypes go first: that keeps each tensor aligned to its elements.
    """
    entries: dict[str, Any] = {RESERVED_NAME: metadata}
    starts = {}
    end = 0
    for name, dtype, shape in sorted(tensors, key=lambda tensor: -DTYPES[tensor[1]].itemsize):
        starts[name] = end
        entries[name] = _description(dtype, shape, end)
        end = entries[name]["data_offsets"][1]
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-(LENGTH_BYTES + len(text)) % ALIGNMENT)
    if len(text) > LONGEST:
        raise UnsupportedState(
            f"one rank's names and plain values take {len(text):,} bytes, and the limit is {LONGEST:,}; "
            "keep bulk data in tensors or arrays"
        )
    header = len(text).to_bytes(LENGTH_BYTES, "little") + text
    return Layout(header, {name: len(header) + start for name, start in starts.items()}, len(header) + end)


class Header:
    """A header that was read back. Raises ValueError and the like where it is malformed."""

    def __init__(self, text: bytes, file_size: int) -> None:
        self._entries = json.loads(text)
        self._data_start = LENGTH_BYTES + len(text)
        self.metadata: dict[str, str] = self._entries.pop(RESERVED_NAME, {})
        # With no overlaps, a file's tensors cannot need more memory than the file is long.
        end = 0
        for start, stop in sorted(entry["data_offsets"] for entry in self._entries.values()):
            if type(start) is not int or start != end or stop < start:
                raise ValueError("tensors overlap or leave a gap")
            end = stop
        if self._data_start + end != file_size:
            raise ValueError("the tensors do not fill the file")

    def offset_of(self, name: str, dtype: str, shape: Shape) -> int:
        entry = self._entries[name]
        start: int = entry["data_offsets"][0]
        if entry != _description(dtype, shape, start) or (self._data_start + start) % DTYPES[dtype].itemsize:
            raise ValueError(f"{name} is not stored as the manifest says")
        return self._data_start + start
