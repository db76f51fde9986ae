"""Reads parts of a checkpoint's tensors. No byte reaches a tensor before its block's checksum has matched."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from drawbar.checkpoint import cuda, disk, header
from drawbar.checkpoint.boxes import Box, Shape
from drawbar.checkpoint.checksums import BLOCK, checksums
from drawbar.checkpoint.errors import malformed
from drawbar.checkpoint.lanes import in_lanes, in_stages
from drawbar.checkpoint.manifest import Manifest, TensorRecord, parse_tensor_type
from drawbar.checkpoint.open_files import OpenFiles, Source
from drawbar.checkpoint.pacing import Stretch, legs
from drawbar.checkpoint.routes import Router, weakest
from drawbar.checkpoint.spans import Span, Spans

OWN_KEY = "drawbar.own"


class Request(NamedTuple):
    """Asks for the part `box` of a saved tensor, to be put in `target`."""

    name: str
    record: TensorRecord
    box: Box
    target: torch.Tensor


class Own(NamedTuple):
    """What a rank saved for itself alone. It overrides the manifest's entries of the same name."""

    trees: dict[str, Any]
    tensors: dict[str, TensorRecord]
    absent: tuple[str, ...] = ()  # top-level keys that only other ranks had


class Reader:
    def __init__(self, router: Router, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self._router = router
        self._headers: dict[int, header.Header] = {}

    def own(self, rank: int) -> Own:
        with malformed(self.folder / self.manifest.shards[rank]):
            own = json.loads(self._header(rank).metadata[OWN_KEY])
            tensors = {}
            for name, described in own["tensors"].items():
                dtype, shape = parse_tensor_type(*described)
                self._header(rank).offset_of(name, dtype, shape)
                tensors[name] = TensorRecord(dtype, shape, [(rank, Box.whole(shape))])
            return Own(dict(own["state"]), tensors, tuple(own["absent"]))

    def fetch_headers(self, ranks: Iterable[int]) -> None:
        """Side by side, as each is one short wait for the disk."""

        def lane(_: int, share: Iterator[int]) -> None:
            for rank in share:
                self._header(rank)

        in_lanes(sorted(set(ranks) - self._headers.keys()), lane)

    def _header(self, rank: int) -> header.Header:
        if rank not in self._headers:
            name = self.manifest.shards[rank]
            size = self.manifest.files[name].size
            with disk.opened(self.folder, name, size) as file, malformed(file.path):
                text = self._beginning(file, name, header.LENGTH_BYTES)
                length = int.from_bytes(text[: header.LENGTH_BYTES], "little")
                end = header.LENGTH_BYTES + length
                if length > header.LONGEST or end > size:
                    raise ValueError("the header is too long")
                if end > len(text):
                    text = self._beginning(file, name, end)
                self._headers[rank] = header.Header(bytes(text[header.LENGTH_BYTES : end]), size)
        return self._headers[rank]

    def _beginning(self, file: disk.File, name: str, size: int) -> memoryview:
        record = self.manifest.files[name]
        size = min(record.size, size + -size % BLOCK)
        memory = disk.allocate(size)
        file.read(memory, size, 0)
        record.check(file.path, 0, checksums(memory[:size], record.algorithm))
        self._router.meter.add(size)
        return memory[:size]

    def read(self, requests: list[Request]) -> str:
        """Returns the name of the route that the data took."""
        spans = self._spans(requests)
        shards = [self.manifest.shards[rank] for rank in spans] or self.manifest.shards[:1]
        records = [self.manifest.files[name] for name in shards]
        route = self._router.for_reading(
            cuda.main_gpu(request.target for request in requests),
            self.folder / shards[0],
            {record.algorithm for record in records},
        )
        stretches = [
            Stretch(rank, start, end - start)
            for rank, record in zip(spans, records, strict=False)
            for start, end in _runs_of_blocks(spans[rank], record.size)
        ]
        buffers = self._router.lane_buffers(route, max(record.size for record in records))
        cuda.finish_queued_work(request.target for request in requests)
        ios = []

        @contextmanager
        def opened(rank: int) -> Iterator[Source]:
            name = self.manifest.shards[rank]
            with (
                disk.opened(self.folder, name, self.manifest.files[name].size, route.io == "direct") as file,
                route.over(file, writing=False) as source,
            ):
                yield source
                ios.append(route.taken(file))

        wanted: Counter[int] = Counter()
        for stretch in stretches:
            wanted[stretch.rank] += stretch.size
        files = OpenFiles(wanted, opened)

        def fetch(slot: int, task: Stretch) -> None:
            rank, offset, size = task
            files.read(rank, buffers[slot].memory(0, size), size, offset, weight=size)

        def deliver(slot: int, task: Stretch) -> None:
            rank, offset, size = task
            buffer, name = buffers[slot], self.manifest.shards[rank]
            record, path = self.manifest.files[name], self.folder / name
            starts = range(offset, offset + size, route.stride)
            copiers = spans[rank].copiers(buffer.tensor, starts, into_buffer=False, gpu=route.gpu)
            summers = buffer.summers(size, route.stride, record.algorithm)
            for position, found, copy in zip(starts, summers, copiers, strict=True):
                record.check(path, position, found())
                copy()
            self._router.meter.add(size)

        pacer = self._router.pacer(route, self.folder, wanted.total(), writing=False)
        with closing(files):
            for pace, tasks in legs(stretches, pacer):
                fetching = self._router.disk_stage(route, fetch, pace.transfers)
                delivering = self._router.memory_stage(route, deliver, pace.copiers)
                in_stages(tasks, pace.buffers, fetching, delivering)
        return weakest(ios or [route.io])

    def _spans(self, requests: list[Request]) -> dict[int, Spans]:
        # Tensors that are cut alike share a record, whose pieces are then searched only once.
        parts: dict[tuple[int, Box], list[_Part]] = {}
        found: dict[int, list[Span]] = {}
        with malformed(f"a shard in {self.folder}"):
            for _, record, box, _ in requests:
                if (id(record), box) not in parts:
                    parts[id(record), box] = _parts(record, box)
            self.fetch_headers({part.rank for some in parts.values() for part in some})
            for name, record, box, target in requests:
                for rank, shape, in_target, in_piece in parts[id(record), box]:
                    offset = self._headers[rank].offset_of(name, record.dtype, shape)
                    span = Span(target[in_target] if in_target else target, offset, shape, in_piece)
                    found.setdefault(rank, []).append(span)
        return {rank: Spans(found[rank]) for rank in sorted(found)}


class _Part(NamedTuple):
    """What a request needs from one rank's piece. None stands for all of the target, or of the piece."""

    rank: int
    piece_shape: Shape
    in_target: tuple[slice, ...] | None
    in_piece: Box | None


def _parts(record: TensorRecord, box: Box) -> list[_Part]:
    return [
        _Part(
            rank,
            piece.size,
            None if common == box else common.within(box).slices(),
            None if common == piece else common.within(piece),
        )
        for rank, piece in (record.pieces if box.volume else ())
        if (common := piece.overlap(box))
    ]


def _runs_of_blocks(spans: Spans, file_size: int) -> list[list[int]]:
    """The start and end of each run of whole blocks that holds spans."""
    runs: list[list[int]] = []
    for span in spans.all:
        start, end = span.start - span.start % BLOCK, min(file_size, span.end + -span.end % BLOCK)
        if runs and start <= runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], end)
        else:
            runs.append([start, end])
    return runs
