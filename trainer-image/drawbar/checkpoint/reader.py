"""Reads parts of a checkpoint's tensors. No byte reaches a tensor before its block's checksum has matched."""

import json
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

from drawbar.checkpoint import cuda, disk, header
from drawbar.checkpoint.boxes import Box
from drawbar.checkpoint.checksums import BLOCK, checksums
from drawbar.checkpoint.errors import malformed
from drawbar.checkpoint.lanes import chunks, in_stages
from drawbar.checkpoint.manifest import Manifest, TensorRecord, parse_tensor_type
from drawbar.checkpoint.routes import Route, Router, weakest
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
        tasks = [
            (rank, offset, size)
            for rank, record in zip(spans, records, strict=False)
            for offset, size in _transfers(spans[rank], record.size, route.chunk)
        ]
        buffers = self._router.lane_buffers(route, max(record.size for record in records))
        cuda.finish_queued_work(request.target for request in requests)
        files = _OpenShards(self, route, Counter(rank for rank, _, _ in tasks))

        def fetch(slot: int, task: tuple[int, int, int]) -> None:
            rank, offset, size = task
            files.read(rank, buffers[slot].memory(0, size), size, offset)

        def deliver(slot: int, task: tuple[int, int, int]) -> None:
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

        stages = self._router.disk_stage(route, fetch), self._router.memory_stage(route, deliver)
        try:
            in_stages(tasks, route.buffers, *stages)
        finally:
            files.close()
        return weakest(files.ios or [route.io])

    def _spans(self, requests: list[Request]) -> dict[int, Spans]:
        found: dict[int, list[Span]] = {}
        with malformed(f"a shard in {self.folder}"):
            for name, record, box, target in requests:
                for rank, piece in record.pieces if box.volume else ():
                    if common := piece.overlap(box):
                        offset = self._header(rank).offset_of(name, record.dtype, piece.size)
                        part = target if common == box else target[common.within(box).slices()]
                        within = None if common == piece else common.within(piece)
                        found.setdefault(rank, []).append(Span(part, offset, piece.size, within))
        return {rank: Spans(found[rank]) for rank in sorted(found)}


def _transfers(spans: Spans, file_size: int, chunk: int) -> Iterable[tuple[int, int]]:
    """The whole blocks that hold the spans, joined into transfers."""
    runs: list[list[int]] = []
    for span in spans.all:
        start, end = span.start - span.start % BLOCK, min(file_size, span.end + -span.end % BLOCK)
        if runs and start <= runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], end)
        else:
            runs.append([start, end])
    return [(start + offset, size) for start, end in runs for offset, size in chunks(end - start, chunk)]


class _OpenShards:
    """Keeps each shard open only from its first transfer to its last: there can be thousands."""

    def __init__(self, reader: Reader, route: Route, transfers: Counter[int]) -> None:
        self.ios: list[str] = []
        self._reader = reader
        self._route = route
        self._left = transfers
        self._open: dict[int, tuple[Any, ExitStack]] = {}
        self._lock = threading.Lock()

    def read(self, rank: int, memory: Any, size: int, offset: int) -> None:
        with self._lock:
            if rank not in self._open:
                self._open[rank] = self._open_shard(rank)
            source, closer = self._open[rank]
        source.read(memory, size, offset)
        with self._lock:
            self._left[rank] -= 1
            if not self._left[rank]:
                del self._open[rank]
                closer.close()

    def _open_shard(self, rank: int) -> tuple[Any, ExitStack]:
        folder, manifest, route = self._reader.folder, self._reader.manifest, self._route
        name = manifest.shards[rank]
        with ExitStack() as stack:
            file = stack.enter_context(
                disk.opened(folder, name, manifest.files[name].size, route.io == "direct")
            )
            stack.callback(lambda: self.ios.append(route.taken(file)))
            return stack.enter_context(route.over(file, writing=False)), stack.pop_all()

    def close(self) -> None:
        for _, closer in self._open.values():
            closer.close()
