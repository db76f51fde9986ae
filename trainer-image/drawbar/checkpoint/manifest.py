"""manifest.json, which makes a folder a checkpoint. What is read from one is checked before it is used."""

import datetime
import functools
import json
import math
import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import xxhash

from drawbar import durable, lookups
from drawbar.checkpoint import disk
from drawbar.checkpoint.boxes import Box, Shape, tile
from drawbar.checkpoint.checksums import ALGORITHMS, BLOCK, DIGITS
from drawbar.checkpoint.errors import Damaged, NewerFormat, UnsupportedState, malformed, storage_errors
from drawbar.checkpoint.garbage import not_collected
from drawbar.checkpoint.header import DTYPES, size_of
from drawbar.checkpoint.repeats import loads_sharing

T = TypeVar("T")

FORMAT = 1
NAME = "manifest.json"
FILES_FOLDER = "files"
LONGEST = 512 << 20
MOST_DIMENSIONS = 64
# Every format must begin like this: the checksum tells a newer format from a flipped bit in the version.
OPENING = re.compile(rb'\{"checksum":"([0-9a-f]{16})",')


class FileRecord(NamedTuple):
    size: int
    algorithm: str
    checksums: str

    def check(self, path: Path, offset: int, found: str) -> None:
        """Compares the checksums of the blocks that begin at `offset`."""
        first = offset // BLOCK * DIGITS
        if (expected := self.checksums[first : first + len(found)]) != found:
            block = next(index for index, digit in enumerate(found) if digit != expected[index]) // DIGITS
            raise Damaged(f"{path} fails its checksum in the block at byte {offset + block * BLOCK:,}")


class TensorRecord(NamedTuple):
    dtype: str
    shape: Shape
    pieces: list[tuple[int, Box]]  # with the rank in whose shard each lies

    def to_json(self) -> dict[str, Any]:
        pieces = [[rank, *box] for rank, box in self.pieces]
        return {"dtype": self.dtype, "shape": self.shape, "pieces": pieces}


@dataclass(frozen=True)
class Manifest:
    step: int | None
    time: str
    io: str
    metadata: dict[str, Any]
    shards: list[str]
    files: dict[str, FileRecord]
    has_files: bool
    per_rank: list[str]
    differing: list[str]  # the other keys in which the ranks were found to differ
    state: dict[str, Any]
    tensors: dict[str, TensorRecord]
    checksum: str = field(default="", compare=False)  # of the text that this was read from

    @property
    def world_size(self) -> int:
        return len(self.shards)

    @property
    def keys(self) -> list[str]:
        return [*self.state, *self.per_rank]

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files.values())


def compact_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def tensors_json(tensors: dict[str, TensorRecord]) -> str:
    """Most tensors are laid out like many others, so each layout is encoded once."""

    @functools.cache
    def encoded(dtype: str, shape: Shape, *pieces: tuple[int, Box]) -> str:
        return compact_json(TensorRecord(dtype, shape, list(pieces)).to_json())

    # A record that many tensors share is hashed once. Replicas have a record each, and often equal ones.
    records = {id(record): record for record in tensors.values()}
    texts = {key: encoded(dtype, shape, *pieces) for key, (dtype, shape, pieces) in records.items()}
    entries = (f"{json.dumps(name)}:{texts[id(record)]}" for name, record in tensors.items())
    return f"{{{','.join(entries)}}}"


def with_checksum(document: str) -> bytes:
    rest = document[1:].encode()
    return b'{"checksum":"%s",%s' % (xxhash.xxh3_64_hexdigest(rest).encode(), rest)


def write_manifest(folder: Path, manifest: Manifest, tensors: str) -> None:
    """`tensors` is `tensors_json(manifest.tensors)`: the bulk of the text, and the same at each save."""
    fields = {"format": FORMAT, "world_size": manifest.world_size, **vars(manifest)}
    fields["files"] = {name: record._asdict() for name, record in manifest.files.items()}
    del fields["tensors"], fields["checksum"]
    text = with_checksum(f'{compact_json(fields)[:-1]},"tensors":{tensors}}}')
    if len(text) > LONGEST:
        raise UnsupportedState(f"the manifest would take {len(text):,} bytes, and the limit is {LONGEST:,}")
    unfinished = folder / f"{NAME}.part"
    with durable.synced(unfinished) as file:
        file.write(text)
    unfinished.rename(folder / NAME)
    durable.sync(folder)


@not_collected()
def read_manifest(folder: str | os.PathLike[str]) -> Manifest:
    lookups.refresh(Path(folder))
    with storage_errors(), disk.opened(Path(folder), NAME, direct=False) as file:
        if os.fstat(file.descriptor).st_size > LONGEST:
            raise Damaged(f"{file.path} is longer than the limit of {LONGEST:,} bytes")
        with os.fdopen(file.descriptor, "rb", closefd=False) as stream:
            text = stream.read()
    opening = OPENING.match(text)
    if not opening:
        raise Damaged(f"{file.path} does not begin like a Drawbar manifest")
    if xxhash.xxh3_64_hexdigest(memoryview(text)[opening.end() :]) != opening[1].decode():
        raise Damaged(f"{file.path} fails its checksum")
    with malformed(file.path):
        document = loads_sharing(text.decode(), "tensors")
        if _typed(document["format"], int) > FORMAT:
            raise NewerFormat(
                f"{folder} has format {document['format']}, and this release reads up to {FORMAT}: "
                "upgrade Drawbar"
            )
        return _parse(document)


def _parse(document: dict[str, Any]) -> Manifest:
    files = {_relative(name): _file(entry) for name, entry in document["files"].items()}
    shards = _typed(document["shards"], list)
    if not shards or len(set(shards)) != document["world_size"] or len(shards) != document["world_size"]:
        raise ValueError("there is not one shard for each rank")
    tensors = _tensor_records(document["tensors"])
    _check_room(tensors, [files[name].size for name in shards])
    datetime.datetime.fromisoformat(document["time"])
    return Manifest(
        step=None if document["step"] is None else _typed(document["step"], int),
        time=_typed(document["time"], str),
        io=_typed(document["io"], str),
        metadata=_typed(document["metadata"], dict),
        shards=shards,
        files=files,
        has_files=_typed(document["has_files"], bool),
        per_rank=[_typed(key, str) for key in document["per_rank"]],
        differing=[_typed(key, str) for key in document["differing"]],
        state=_typed(document["state"], dict),
        tensors=tensors,
        checksum=document["checksum"],
    )


def _tensor_records(entries: dict[str, Any]) -> dict[str, TensorRecord]:
    """Tensors that are cut alike share one entry, and so one record."""
    tensors = {}
    tilings: dict[str, list[Box]] = {}
    records: dict[int, TensorRecord] = {}
    for name, entry in entries.items():
        if id(entry) not in records:
            dtype, shape = parse_tensor_type(entry["dtype"], entry["shape"])
            pieces = entry["pieces"]
            # Replicas are cut alike too, though other ranks write them.
            corners = [piece[1:] for piece in pieces]
            if (boxes := tilings.get(geometry := repr((shape, corners)))) is None:
                boxes = tilings[geometry] = [Box(_extents(start), _extents(size)) for start, size in corners]
                if not tile(boxes, shape):
                    raise ValueError(f"the pieces of {name} do not make it whole")
            ranks = _extents([piece[0] for piece in pieces])
            if len(set(ranks)) != len(ranks):
                raise ValueError(f"one shard has two pieces of {name}")
            records[id(entry)] = TensorRecord(dtype, shape, list(zip(ranks, boxes, strict=True)))
        tensors[name] = records[id(entry)]
    return tensors


def _check_room(tensors: dict[str, TensorRecord], room: list[int]) -> None:
    uses = Counter(map(id, tensors.values()))
    for record in tensors.values():
        if count := uses.pop(id(record), 0):
            for rank, box in record.pieces:
                room[rank] -= count * size_of(record.dtype, box.size)
    if min(room) < 0:
        raise ValueError("the tensors are larger than the files that hold them")


def parse_tensor_type(dtype: Any, shape: Any) -> tuple[str, Shape]:
    extents = _extents(shape)
    if dtype not in DTYPES or len(extents) > MOST_DIMENSIONS or math.prod(filter(None, extents)) >= 2**58:
        raise ValueError(f"no tensor has the dtype {dtype!r} and the shape {shape!r}")
    return dtype, extents


def _file(entry: dict[str, Any]) -> FileRecord:
    record = FileRecord(_typed(entry["size"], int), entry["algorithm"], _typed(entry["checksums"], str))
    blocks = -(-record.size // BLOCK)
    if record.size < 0 or record.algorithm not in ALGORITHMS or len(record.checksums) != blocks * DIGITS:
        raise ValueError("a file's checksums do not fit its size")
    return record


def _relative(name: str) -> str:
    if any(part in ("", ".", "..") or b"\0" in os.fsencode(part) for part in name.split("/")):
        raise ValueError(f"the file name {name!r} does not stay inside the checkpoint")
    return name


def _extents(values: Any) -> Shape:
    if not all(type(value) is int and value >= 0 for value in _typed(values, list)):
        raise ValueError(f"{values!r} is not a list of counts")
    return tuple(values)


def _typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise ValueError(f"{value!r} is not a {kind.__name__}")
    return value
