"""Geometry of the rectangular parts into which tensors are sharded."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]

# Checking a tiling costs two to this power for each box. No device mesh has so many dimensions.
_MOST_CUT_DIMENSIONS = 6


class Box(NamedTuple):
    start: Shape
    size: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return shared_box((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return math.prod(self.size)

    def overlap(self, other: "Box") -> "Box | None":
        if self == other:
            return self if self.volume else None
        start, size = [], []
        for mine, my_size, theirs, their_size in zip(*self, *other, strict=True):
            low, high = max(mine, theirs), min(mine + my_size, theirs + their_size)
            if low >= high:
                return None
            start.append(low)
            size.append(high - low)
        return Box(tuple(start), tuple(size))

    def within(self, outer: "Box") -> "Box":
        """This box, measured from the corner of `outer`."""
        return Box(tuple(a - b for a, b in zip(self.start, outer.start, strict=True)), self.size)

    def moved_by(self, offsets: Shape) -> "Box":
        return Box(tuple(a + b for a, b in zip(self.start, offsets, strict=True)), self.size)

    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(*self, strict=True))

    def flat_range(self, shape: Shape) -> tuple[int, int]:
        """Where the box begins and ends among the elements of a row-major array of this shape."""
        first = last = 0
        for start, size, extent in zip(*self, shape, strict=True):
            first = first * extent + start
            last = last * extent + start + size - 1
        return first, last + 1

    def split_rows(self, parts: int) -> list["Box"]:
        cuts = [self.size[0] * part // parts for part in range(parts + 1)]
        return [
            Box((self.start[0] + low, *self.start[1:]), (high - low, *self.size[1:]))
            for low, high in itertools.pairwise(cuts)
        ]


@functools.lru_cache(maxsize=1 << 14)
def shared_box(start: Shape, size: Shape) -> Box:
    """A model repeats a few shapes, so a plan that shares its boxes keeps far fewer objects alive."""
    return Box(start, size)


def boxes_of_range(shape: Shape, low: int, high: int) -> Iterator[Box]:
    """Elements `low` to `high` of a row-major array, in order, as a few boxes that are each contiguous."""
    if low >= high:
        return
    if not shape:
        yield Box((), ())
        return
    row = math.prod(shape[1:])
    while low < high:
        index, inside = divmod(low, row)
        if inside == 0 and (rows := (high - low) // row):
            yield Box((index, *[0] * (len(shape) - 1)), (rows, *shape[1:]))
            low += rows * row
        else:
            end = min(row, inside + high - low)
            for box in boxes_of_range(shape[1:], inside, end):
                yield Box((index, *box.start), (1, *box.size))
            low += end - inside


def tile(boxes: Sequence[Box], shape: Shape) -> bool:
    """Whether the boxes cover each element of the shape exactly once."""
    whole = Box.whole(shape)
    if len(boxes) == 1 and boxes[0] == whole:
        return True
    if not whole.volume:
        return not boxes
    if any(len(box.start) != len(shape) or len(box.size) != len(shape) for box in boxes):
        return False
    cut = [d for d in range(len(shape)) if any((b.start[d], b.size[d]) != (0, shape[d]) for b in boxes)]
    if len(cut) > _MOST_CUT_DIMENSIONS:
        return False
    # A box is the signed sum of the orthants at its corners, so in a tiling all corners cancel.
    corners: Counter[Shape] = Counter()
    for box, sign in [(whole, -1), *((box, 1) for box in boxes)]:
        for far in itertools.product((0, 1), repeat=len(cut)):
            corner = tuple(box.start[d] + box.size[d] * side for d, side in zip(cut, far, strict=True))
            corners[corner] += -sign if sum(far) % 2 else sign
    return not any(corners.values())
