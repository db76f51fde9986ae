"""Decides which rank writes which piece of each tensor. Pure functions."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from drawbar.checkpoint.boxes import Box, Shape, tile
from drawbar.checkpoint.errors import UnsupportedState
from drawbar.checkpoint.header import size_of
from drawbar.checkpoint.manifest import TensorRecord

_SMALLEST_SPLIT = 1 << 20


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
        return cls(name, dtype, tuple(shape), Box(tuple(start), tuple(size)), first_holder_writes)


def find_differing(holdings: Sequence[Sequence[Holding]], prints: Sequence[Sequence[str]]) -> list[list[str]]:
    """For each rank, the plain tensors in which it differs from the first rank that has the same name.

    `prints` has a fingerprint for each holding, which is empty for a DTensor.
    """
    first: dict[str, tuple[str, Shape, str]] = {}
    differing: list[list[str]] = []
    for rank, (held, fingerprints) in enumerate(zip(holdings, prints, strict=True)):
        differing.append([])
        if rank and fingerprints == prints[0] and held == holdings[0]:
            continue
        for holding, fingerprint in zip(held, fingerprints, strict=True):
            value = (holding.dtype, holding.shape, fingerprint)
            if first.setdefault(holding.name, value) != value:
                if not fingerprint:
                    raise UnsupportedState(f"the ranks disagree on the dtype or shape of {holding.name}")
                differing[rank].append(holding.name)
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

    sizes = {(name, box): size_of(tensors[name].dtype, box.size) for name, box in holders}
    too_large = max(_SMALLEST_SPLIT, sum(sizes.values()) // (4 * len(holdings)))
    loads = [0] * len(holdings)

    def give(name: str, box: Box, rank: int) -> None:
        tensors[name].pieces.append((rank, box))
        loads[rank] += size_of(tensors[name].dtype, box.size)

    # What only one rank can write comes first, then the rest from large to small.
    for name, box in sorted(holders, key=lambda piece: (len(holders[piece]) > 1, -sizes[piece])):
        ranks = holders[name, box]
        if not box.volume and tensors[name].pieces:
            continue
        if (
            sizes[name, box] > too_large
            and (parts := min(len(ranks), box.size[0], sizes[name, box] // too_large + 1)) > 1
        ):
            for rank, part in zip(sorted(ranks, key=loads.__getitem__), box.split_rows(parts), strict=False):
                give(name, part, rank)
        else:
            give(name, box, min(ranks, key=loads.__getitem__))

    for name, record in tensors.items():
        if not tile([box for _, box in record.pieces], record.shape):
            raise UnsupportedState(
                f"the ranks' parts of {name} do not make it whole: every rank that holds a part must save it"
            )
    return tensors
