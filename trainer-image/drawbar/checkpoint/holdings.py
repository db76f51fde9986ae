"""What a rank holds, in a form that rank 0 need not take apart again for each of hundreds of ranks.

A model repeats a few shapes, and most ranks hold the same tensors. So a rank sends a catalogue of its
tensors, which is the same text as its peers', and one box for each kind of tensor in that catalogue.
"""

import base64
import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from drawbar.checkpoint.boxes import Box, Shape, shared_box


class Kind(NamedTuple):
    dtype: str
    shape: Shape
    first_holder_writes: bool
    mesh_size: int


class Holding(NamedTuple):
    """What one rank has of one tensor."""

    name: str
    dtype: str
    shape: Shape
    box: Box
    first_holder_writes: bool
    mesh_size: int = 0  # of a DTensor


@dataclass(frozen=True, eq=False)
class Catalogue:
    """Compared by identity: ranks that sent the same text share one."""

    text: str
    kinds: list[Kind]
    numbers: dict[str, int]  # of each tensor's kind, in the rank's order


class Holdings(NamedTuple):
    catalogue: Catalogue
    boxes: list[Box]  # one for each kind


def describe(holdings: Iterable[Holding]) -> tuple[str, list[Box]]:
    parts: dict[tuple[str, Shape, bool, int, Box], int] = {}
    numbers = {
        name: parts.setdefault((dtype, shape, first_holder_writes, mesh_size, box), len(parts))
        for name, dtype, shape, box, first_holder_writes, mesh_size in holdings
    }
    text = json.dumps([[part[:-1] for part in parts], numbers])
    # Names are long and much alike, and rank 0 receives them from every rank.
    return base64.b64encode(zlib.compress(text.encode(), 1)).decode(), [part[-1] for part in parts]


def read_description(description: Any, known: dict[str, Catalogue]) -> Holdings:
    """Takes what `describe` gave, after a trip through JSON. A new catalogue is added to `known`."""
    text, boxes = description
    if text not in known:
        kinds, numbers = json.loads(zlib.decompress(base64.b64decode(text)))
        known[text] = Catalogue(
            text, [Kind(dtype, tuple(shape), *rest) for dtype, shape, *rest in kinds], numbers
        )
    return Holdings(known[text], [shared_box(tuple(start), tuple(size)) for start, size in boxes])
