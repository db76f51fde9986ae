"""Decides which rank writes which piece of each tensor. Pure functions.

Every rank waits for this, so what holds for many tensors or many ranks is worked out once for them all.
"""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from drawbar.checkpoint.boxes import Box, Shape, shared_box, tile
from drawbar.checkpoint.errors import UnsupportedState
from drawbar.checkpoint.header import size_of
from drawbar.checkpoint.holdings import Catalogue, Holdings
from drawbar.checkpoint.manifest import TensorRecord

_SMALLEST_SPLIT = 1 << 20
# Reads are of whole blocks, so small replicas, such as an optimizer's step counts, go to one rank in bundles
# of this size. Dealt out singly, they would make every rank read from every shard.
_BUNDLE = 256 << 10

Ranks = tuple[int, ...]


def find_differing(catalogues: Sequence[Catalogue], prints: Sequence[str]) -> list[tuple[str, ...]]:
    """For each rank, the plain tensors in which it differs from the first rank that has the same name.

    A rank's `prints` has a fingerprint and a comma for each tensor. That of a DTensor is empty.
    """
    first: dict[str, tuple[str, Shape, str]] = {}

    @functools.cache
    def differing(catalogue: Catalogue, fingerprints: str) -> tuple[str, ...]:
        names = []
        for (name, number), found in zip(
            catalogue.numbers.items(), fingerprints.split(",")[:-1], strict=True
        ):
            dtype, shape, *_ = catalogue.kinds[number]
            if first.setdefault(name, (dtype, shape, found)) != (dtype, shape, found):
                if not found:
                    raise UnsupportedState(f"the ranks disagree on the dtype or shape of {name}")
                names.append(name)
        return tuple(names)

    return [differing(*rank) for rank in zip(catalogues, prints, strict=True)]


def assign(holdings: Sequence[Holdings], differing: Sequence[Collection[str]]) -> dict[str, TensorRecord]:
    """Gives each distinct piece to one of the ranks that hold it, so that all write about as much.

    Tensors that leave no choice, and are cut alike, share one record.
    """
    order, alike = _group(holdings, differing)
    loads = [0] * len(holdings)
    records: dict[str, TensorRecord] = {}
    replicas: list[tuple[Ranks, int, TensorRecord, Box]] = []
    tiles = functools.cache(tile)
    for held, names in alike:
        rank, number = held[0]
        dtype, shape, *_ = holdings[rank].catalogue.kinds[number]
        holders = _holders(holdings, held, shape)
        if not tiles(tuple(holders), shape):
            raise UnsupportedState(
                f"the ranks' parts of {names[0]} do not make it whole: "
                "every rank that holds a part must save it"
            )
        sole = [(ranks[0], box) for box, ranks in holders.items() if len(ranks) == 1]
        shared = [(ranks, size_of(dtype, box.size), box) for box, ranks in holders.items() if len(ranks) > 1]
        for rank, box in sole:
            loads[rank] += len(names) * size_of(dtype, box.size)
        record = TensorRecord(dtype, shape, sole)
        for name in names:
            records[name] = own = TensorRecord(dtype, shape, list(sole)) if shared else record
            replicas += [(ranks, size, own, box) for ranks, size, box in shared]
    _spread(replicas, loads)
    return {name: records[name] for name in order}


def _group(
    holdings: Sequence[Holdings], differing: Sequence[Collection[str]]
) -> tuple[list[str], Iterable[tuple[list[tuple[int, int]], list[str]]]]:
    """All names; and those that are held alike, after each holder's rank and its number for their kind."""
    peers: dict[tuple[Catalogue, frozenset[str]], list[int]] = {}
    for rank, (held, names) in enumerate(zip(holdings, differing, strict=True)):
        peers.setdefault((held.catalogue, frozenset(names)), []).append(rank)
    places: dict[str, list[tuple[int, int]]] = {}
    for index, (catalogue, skipped) in enumerate(peers):
        for name, number in catalogue.numbers.items():
            if name not in skipped:
                places.setdefault(name, []).append((index, number))
    alike: dict[tuple[tuple[int, int], ...], list[str]] = {}
    for name, place in places.items():
        alike.setdefault(tuple(place), []).append(name)
    ranks = list(peers.values())
    return list(places), (
        (sorted((rank, number) for index, number in place for rank in ranks[index]), names)
        for place, names in alike.items()
    )


def _holders(holdings: Sequence[Holdings], held: list[tuple[int, int]], shape: Shape) -> dict[Box, Ranks]:
    """The distinct pieces of a tensor, with the ranks that may write each."""
    holders: dict[Box, list[int]] = {}
    for rank, number in held:
        catalogue, boxes = holdings[rank]
        box = boxes[number]
        if box.volume or box == Box.whole(shape):
            ranks = holders.setdefault(box, [])
            if not (ranks and catalogue.kinds[number].first_holder_writes):
                ranks.append(rank)
    return {box: tuple(ranks) for box, ranks in holders.items()}


def _spread(replicas: list[tuple[Ranks, int, TensorRecord, Box]], loads: list[int]) -> None:
    """Adds each replica to its record, from large to small. `loads` has the bytes that each rank writes."""
    total = sum(loads) + sum(size for _, size, _, _ in replicas)
    too_large = max(_SMALLEST_SPLIT, total // (4 * len(loads)))
    # For each set of holders: who takes their bundle, and how full it is.
    bundles: dict[Ranks, tuple[int, int]] = {}

    def writer_among(ranks: Ranks, size: int) -> int:
        rank, filled = bundles.get(ranks, (0, _BUNDLE + 1))
        if filled + size > _BUNDLE:
            rank, filled = min(ranks, key=loads.__getitem__), 0
        bundles[ranks] = rank, filled + size
        return rank

    def give(record: TensorRecord, box: Box, size: int, rank: int) -> None:
        record.pieces.append((rank, box))
        loads[rank] += size

    for ranks, size, record, box in sorted(replicas, key=lambda replica: -replica[1]):
        if size > too_large and (parts := min(len(ranks), box.size[0], size // too_large + 1)) > 1:
            for rank, part in zip(sorted(ranks, key=loads.__getitem__), box.split_rows(parts), strict=False):
                give(record, part, size_of(record.dtype, part.size), rank)
        else:
            give(record, box, size, writer_among(ranks, size))


def shares(tensors: Mapping[str, TensorRecord], catalogues: Sequence[Catalogue]) -> list[dict[str, Any]]:
    """What each rank writes, for `pieces_of`: the number of each tensor's record, and its parts of those."""
    records = {id(record): record for record in tensors.values()}
    numbers = {identity: number for number, identity in enumerate(records)}
    parts: list[list[tuple[int, Box, bool]]] = [[] for _ in catalogues]
    for number, record in enumerate(records.values()):
        for rank, box in record.pieces:
            parts[rank].append((number, box, len(record.pieces) > 1))

    @functools.cache
    def records_in(catalogue: Catalogue) -> list[int]:
        return [numbers[id(tensors[name])] for name in catalogue.numbers]

    return [
        {"records": records_in(catalogue), "parts": own}
        for catalogue, own in zip(catalogues, parts, strict=True)
    ]


def pieces_of(names: Iterable[str], share: Mapping[str, Any]) -> list[tuple[str, Box]]:
    """A rank's pieces. Whole tensors come first, so that the rank's own parts do not lie between them."""
    boxes = {number: shared_box(tuple(start), tuple(size)) for number, (start, size), _ in share["parts"]}
    is_cut = {number: cut for number, _, cut in share["parts"]}
    own = [(name, number) for name, number in zip(names, share["records"], strict=True) if number in boxes]
    return [(name, boxes[number]) for name, number in sorted(own, key=lambda piece: is_cut[piece[1]])]
