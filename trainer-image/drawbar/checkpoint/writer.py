"""Writes one rank's shard: straight from the tensors through a few small buffers, or from a snapshot."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from drawbar.checkpoint import cuda, disk
from drawbar.checkpoint.buffers import Buffer, DeviceBuffer
from drawbar.checkpoint.errors import CheckpointError
from drawbar.checkpoint.header import lay_out
from drawbar.checkpoint.lanes import LANES, chunks, in_lanes, in_stages
from drawbar.checkpoint.manifest import FileRecord
from drawbar.checkpoint.pacing import Pacer, Stretch, legs
from drawbar.checkpoint.routes import Route, Router
from drawbar.checkpoint.spans import Span, Spans
from drawbar.checkpoint.values import dtype_name

Written = tuple[FileRecord, str]
# Takes a slot, and a chunk's offset and size. Gives the memory that holds the chunk, and its checksums.
Prepare = Callable[[int, int, int], tuple[Any, str]]


class ChangedDuringCopy(CheckpointError):
    pass


@dataclass(frozen=True)
class Piece:
    name: str
    tensor: torch.Tensor
    # Set if the copy may wait until the next optimizer step: the tensor whose version shows any change.
    watched: torch.Tensor | None = None


class ShardWriter:
    """Made on the training thread. `write` may then run on any."""

    def __init__(self, router: Router, path: Path, pieces: list[Piece], metadata: dict[str, str]) -> None:
        self._router = router
        self._path = path
        self._pieces = pieces
        described = [
            (piece.name, dtype_name(piece.tensor.dtype), tuple(piece.tensor.shape)) for piece in pieces
        ]
        self._layout = lay_out(described, metadata)
        self._route = router.for_writing(cuda.main_gpu(piece.tensor for piece in pieces), path.parent)
        cuda.finish_queued_work(piece.tensor for piece in pieces)

    def _spans(self, pieces: list[Piece], with_header: bool) -> Spans:
        spans = [Span(piece.tensor, self._layout.offsets[piece.name]) for piece in pieces]
        if with_header:
            spans.append(Span(torch.frombuffer(bytearray(self._layout.header), dtype=torch.uint8), 0))
        return Spans(spans)

    def write(self) -> Written:
        """Reads the live tensors, so nothing may change them until it returns."""
        prepare = self._through_lane_buffers(self._spans(self._pieces, with_header=True))
        pacer = self._router.pacer(self._route, self._path.parent, self._layout.size, writing=True)
        return self._write_chunks(prepare, pacer)

    def _through_lane_buffers(self, spans: Spans) -> Prepare:
        buffers = self._router.lane_buffers(self._route, self._layout.size)

        def fill(slot: int, offset: int, size: int) -> tuple[Any, str]:
            route, buffer, sums = self._route, buffers[slot], []
            starts = range(offset, offset + size, route.stride)
            copiers = spans.copiers(buffer.tensor, starts, into_buffer=True, gpu=route.gpu)
            summers = buffer.summers(size, route.stride, route.algorithm)
            for copy, checksums in zip(copiers, summers, strict=True):
                copy()
                sums.append(checksums())
            return buffer.memory(0, size), "".join(sums)

        return fill

    def _from_snapshot(self, image: Buffer) -> tuple[Prepare, int]:
        """Also gives the number of lanes that may prepare at once."""
        if isinstance(image, DeviceBuffer) and not self._route.uses_kvikio:
            # Several chunks leaving the GPU at once hold up the training's kernels.
            return self._through_lane_buffers(Spans([Span(image.tensor, 0)])), 1

        def in_place(slot: int, offset: int, size: int) -> tuple[Any, str]:
            return image.memory(offset, size), image.checksums(offset, size, self._route.algorithm)

        return in_place, LANES

    def snapshot(
        self, copied: threading.Event, trained: bool = False, host_room: int | None = None
    ) -> Callable[[], Written]:
        """Copies what cannot wait, and returns the function that copies the rest and writes the file.

        That function sets `copied` as soon as the tensors may change.
        """
        image = self._snapshot_buffer(trained, host_room)
        if image is None:
            self._router.snapshots.warn_once()
            written = self.write()
            copied.set()
            return lambda: written
        later = [piece for piece in self._pieces if piece.watched is not None]
        versions = [
            (piece.name, watched, watched._version)
            for piece in later
            if (watched := piece.watched) is not None
        ]
        now = self._spans([piece for piece in self._pieces if piece.watched is None], with_header=False)
        # Within a GPU, waiting for each chunk would take longer than copying it.
        stride = self._layout.size if image.tensor.is_cuda else self._route.chunk
        parts = chunks(self._layout.size, stride)
        self._copy(now, image, [part for part in parts if now.among(*part)], LANES, lambda offset: None)
        ready = {offset: threading.Event() for offset, _ in parts}
        prepare, lanes = self._from_snapshot(image)
        errors: list[BaseException] = []

        def copy_the_rest() -> None:
            try:
                self._copy(
                    self._spans(later, with_header=True), image, parts, 2, lambda offset: ready[offset].set()
                )
                _check_unchanged(versions)
            except BaseException as error:
                errors.append(error)
            finally:
                # A snapshot must not keep alive tensors that the training has let go.
                self._pieces = []
                later.clear()
                versions.clear()
                for event in (copied, *ready.values()):
                    event.set()

        def when_ready(slot: int, offset: int, size: int) -> tuple[Any, str]:
            ready[offset - offset % stride].wait()
            if errors:
                raise errors[0]
            return prepare(slot, offset, size)

        def finish() -> Written:
            copier = threading.Thread(target=copy_the_rest, name="drawbar-snapshot")
            copier.start()
            try:
                # Starting the writers takes the GIL from the copy, for which the optimizer may be waiting.
                ready[0].wait()
                # Beside the training, a rate says little, and small transfers would take the GIL more often.
                written = self._write_chunks(when_ready, Pacer(self._route.pace._replace(copiers=lanes)))
            finally:
                copier.join()
            if errors:
                raise errors[0]
            return written

        if not later:
            copied.set()
        return finish

    def _snapshot_buffer(self, trained: bool, host_room: int | None) -> Buffer | None:
        """None if there is no room for a copy, so that the shard must be written at once."""
        gpu, size, snapshots = self._route.gpu, self._layout.size, self._router.snapshots
        if not self._route.uses_kvikio:
            elsewhere = (piece.tensor.nbytes for piece in self._pieces if piece.tensor.device != gpu)
            prefer_gpu = trained and gpu is not None and sum(elsewhere) <= self._route.chunk
            return snapshots.for_host_io(gpu, size, host_room, prefer_gpu)
        image = snapshots.for_kvikio(gpu, size, host_room)
        if image is None and self._router.gds_mode != "Required":
            # Even if the save then blocks: kvikio's buffers would need the GPU's memory too.
            self._route = Route("direct", gpu)
            return snapshots.for_host_io(gpu, size, host_room, prefer_gpu=False)
        return image

    def _copy(
        self,
        spans: Spans,
        image: Buffer,
        parts: list[tuple[int, int]],
        lanes: int,
        done: Callable[[int], None],
    ) -> None:
        gpu = self._route.gpu

        @torch.inference_mode()
        def lane(index: int, tasks: Iterator[tuple[int, int]]) -> None:
            self._router.streams.enter(gpu, ("copy", index))
            for offset, size in tasks:
                spans.copy(image.tensor[offset:], offset, size, into_buffer=True, gpu=gpu)
                done(offset)

        in_lanes(parts, lane, lanes)

    def _write_chunks(self, prepare: Prepare, pacer: Pacer) -> Written:
        router, route, size = self._router, self._route, self._layout.size
        sums = {}
        prepared = {}

        def stage(slot: int, task: Stretch) -> None:
            prepared[slot], sums[task.offset] = prepare(slot, task.offset, task.size)

        def store(slot: int, task: Stretch) -> None:
            target.write(prepared.pop(slot), task.size, task.offset)
            router.meter.add(task.size)

        with (
            disk.created(self._path, size, route.io == "direct") as file,
            route.over(file, writing=True) as target,
        ):
            for pace, tasks in legs([Stretch(0, 0, size)], pacer):
                staging = router.memory_stage(route, stage, pace.copiers)
                in_stages(tasks, pace.buffers, staging, router.disk_stage(route, store, pace.transfers))
        record = FileRecord(size, route.algorithm, "".join(sums[offset] for offset in sorted(sums)))
        return record, route.taken(file)


def _check_unchanged(versions: list[tuple[str, torch.Tensor, int]]) -> None:
    for name, tensor, version in versions:
        if tensor._version != version:
            raise ChangedDuringCopy(
                f"{name} changed outside an optimizer step while it was being copied; "
                "from now on, the copy will finish before training goes on"
            )
