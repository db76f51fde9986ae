"""Decides which rank writes which piece of each tensor. Pure functions."""

import functools
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from drawbar.checkpoint.boxes import Box, Shape, shared_box, tile
from drawbar.checkpoint.errors import UnsupportedState
from drawbar.checkpoint.header import size_of
from drawbar.checkpoint.manifest import TensorRecord

_SMALLEST_SPLIT = 1 << 20
# Reads are of whole blocks, so small replicas, such as an optimizer's step counts, go to one rank in bundles
# of this size. Dealt out singly, they would make every rank read from every shard.
_BUNDLE = 256 << 10


class Holding(NamedTuple):
    """What one rank has of one tensor."""

    name: str
    dtype: str
    shape: Shape
    box: Box
    first_holder_writes: bool

    @classmethod
    def from_json(cls, row: list[Any]) -> "Holding":
        name, dtype, shape, (start, size), first_holder_writes = row
        box = shared_box(tuple(start), tuple(size))
        return cls(
            name, sys.intern(dtype), box.size if size == shape else tuple(shape), box, first_holder_writes
        )


def digest_of_kinds(holdings: Sequence[Holding]) -> str:
    """Equal for ranks that hold the same tensors in the same order, whichever parts of them."""
    return xxhash.xxh3_128_hexdigest(
        repr([(held.name, held.dtype, held.shape) for held in holdings]).encode()
    )


def find_differing(holdings: Sequence[Sequence[Holding]], prints: Sequence[Sequence[str]]) -> list[list[str]]:
    """For each rank, the plain tensors in which it differs from the first rank that has the same name.

    `prints` has a fingerprint for each holding, which is empty for a DTensor.
    """
    first: dict[str, tuple[str, Shape, str]] = {}
    differing: list[list[str]] = []
    for held, fingerprints in zip(holdings, prints, strict=True):
        differing.append([])
        for holding, fingerprint in zip(held, fingerprints, strict=True):
            value = (holding.dtype, holding.shape, fingerprint)
            if first.setdefault(holding.name, value) != value:
                if not fingerprint:
                    raise UnsupportedState(f"the ranks disagree on the dtype or shape of {holding.name}")
                differing[-1].append(holding.name)
    return differing


def assign(
    holdings: Sequence[Sequence[Holding]], differing: Sequence[Collection[str]]
) -> dict[str, TensorRecord]:
    """Gives each distinct piece to one of the ranks that hold it, so that all write about as much."""
    tensors: dict[str, TensorRecord] = {}
    holders: dict[tuple[str, Box], list[int]] = {}
    for rank, held in enumerate(holdings):
        skipped = set(differing[rank])
        for name, dtype, shape, box, first_holder_writes in held:
            tensors.setdefault(name, TensorRecord(dtype, shape, []))
            if name not in skipped and (box.volume or box.size == shape):
                ranks = holders.setdefault((name, box), [])
                if not (ranks and first_holder_writes):
                    ranks.append(rank)

    pieces = [
        (ranks, size_of(tensors[name].dtype, box.size), tensors[name], box)
        for (name, box), ranks in holders.items()
    ]
    too_large = max(_SMALLEST_SPLIT, sum(piece[1] for piece in pieces) // (4 * len(holdings)))
    loads = [0] * len(holdings)
    # For each set of holders: who takes their bundle, and how full it is.
    bundles: dict[tuple[int, ...], tuple[int, int]] = {}

    def writer_among(ranks: list[int], size: int) -> int:
        rank, filled = bundles.get(key := tuple(ranks), (0, _BUNDLE + 1))
        if filled + size > _BUNDLE:
            rank, filled = min(ranks, key=loads.__getitem__), 0
        bundles[key] = rank, filled + size
        return rank

    def give(record: TensorRecord, box: Box, size: int, rank: int) -> None:
        record.pieces.append((rank, box))
        loads[rank] += size

    # What only one rank can write comes first, then the rest from large to small.
    for ranks, size, record, box in sorted(pieces, key=lambda piece: (len(piece[0]) > 1, -piece[1])):
        if not size and record.pieces:
            continue
        if size > too_large and (parts := min(len(ranks), box.size[0], size // too_large + 1)) > 1:
            for rank, part in zip(sorted(ranks, key=loads.__getitem__), box.split_rows(parts), strict=False):
                give(record, part, size_of(record.dtype, part.size), rank)
        else:
            give(record, box, size, writer_among(ranks, size))

    # A model repeats a few shapes.
    tiles = functools.cache(tile)
    for name, record in tensors.items():
        if not tiles(tuple(box for _, box in record.pieces), record.shape):
            raise UnsupportedState(
                f"the ranks' parts of {name} do not make it whole: every rank that holds a part must save it"
            )
    return tensors


def shares(tensors: Mapping[str, TensorRecord], ranks: int) -> list[list[tuple[str, Box]]]:
    """Each rank's pieces. Whole tensors come first, so that the rank's own parts do not lie between them."""
    pieces: list[list[tuple[str, Box]]] = [[] for _ in range(ranks)]
    for name in sorted(tensors, key=lambda name: len(tensors[name].pieces) > 1):
        for rank, box in tensors[name].pieces:
            pieces[rank].append((name, box))
    return pieces
