"""Chooses the way between tensors and files: through GDS, kvikio's POSIX mode, O_DIRECT or the page cache."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from drawbar.checkpoint import cuda, disk, gds
from drawbar.checkpoint.buffers import Buffer, HostBuffer, idle_device_buffer
from drawbar.checkpoint.checksums import BLOCK, DOT64, XXH3
from drawbar.checkpoint.errors import CheckpointError, GdsUnproven
from drawbar.checkpoint.lanes import LANES, Meter, Stage, Task
from drawbar.checkpoint.pacing import DEEP, SHALLOW, SMALLEST, Pace, Pacer
from drawbar.checkpoint.snapshots import Snapshots
from drawbar.cores import usable_cores

logger = logging.getLogger(__name__)

GDS_MODES = ("Required", "Preferred", "Ignored")
IO_VARIABLE = "DRAWBAR_CHECKPOINT_IO"
_BEST_FIRST = ("gds", "kvikio", "direct", "buffered")
# kvikio waits for the default stream before each transfer, so its transfers are few and large.
_KVIKIO_CHUNK = 64 << 20
_CPU = torch.device("cpu")


def weakest(ios: list[str]) -> str:
    return max(ios, key=_BEST_FIRST.index)


@dataclass(frozen=True)
class Route:
    io: str
    gpu: torch.device | None

    @property
    def uses_kvikio(self) -> bool:
        return self.io in ("gds", "kvikio")

    @property
    def chunk(self) -> int:
        return _KVIKIO_CHUNK if self.uses_kvikio else DEEP.chunk

    @property
    def stride(self) -> int:
        """How much is copied and hashed in one go. On a CPU, the second pass then finds it in the cache."""
        return self.chunk if self.gpu or self.uses_kvikio else BLOCK

    @property
    def buffers(self) -> int:
        return LANES if self.uses_kvikio else DEEP.buffers

    @property
    def pace(self) -> Pace:
        return DEEP._replace(chunk=self.chunk, buffers=self.buffers)

    @property
    def algorithm(self) -> str:
        return DOT64 if self.uses_kvikio else XXH3

    @contextmanager
    def over(self, file: disk.File, *, writing: bool) -> Iterator[disk.File | gds.KvikioFile]:
        if self.uses_kvikio:
            with gds.kvikio_file(file.path, writing=writing, gds=self.io == "gds") as handle:
                yield handle
        else:
            yield file

    def taken(self, file: disk.File) -> str:
        return self.io if self.uses_kvikio else file.io


class Router:
    """Keeps what outlasts one save or load: the proofs of GDS, the buffers and the streams."""

    def __init__(self, gds_mode: str = "Ignored") -> None:
        if gds_mode not in GDS_MODES:
            raise ValueError(f"gds is {gds_mode!r}, and must be one of {', '.join(GDS_MODES)}")
        self.gds_mode = gds_mode
        self.meter = Meter()
        self.streams = cuda.Streams()
        # The buffers of a blocking save would take as much as a small copy.
        self.snapshots = Snapshots(always_allowed=DEEP.buffers * DEEP.chunk)
        self._causes: dict[tuple[int, torch.device, object], str] = {}
        self._pacers: dict[tuple[int, Route, bool], Pacer] = {}
        self._lane_buffers: list[HostBuffer] = []

    def for_writing(self, gpu: torch.device | None, directory: Path) -> Route:
        return self._choose(gpu, directory, cuda.try_writing)

    def for_reading(self, gpu: torch.device | None, shard: Path, algorithms: set[str]) -> Route:
        route = self._choose(gpu, shard, cuda.try_reading)
        if not route.uses_kvikio or algorithms <= {DOT64}:
            return route
        level = logging.WARNING if self.gds_mode == "Required" else logging.INFO
        logger.log(level, "%s was written without GDS, so only the host can check it", shard.parent)
        return Route("direct", gpu)

    def _choose(
        self, gpu: torch.device | None, path: Path, trial: Callable[[torch.device, Path], None]
    ) -> Route:
        if self.gds_mode == "Required":
            gpu = gpu or cuda.current_gpu()
            if cause := self._why_not(gpu, path, trial):
                raise GdsUnproven(f"GPUDirect Storage is required, and does not work at {path}: {cause}")
            return Route("gds", gpu)
        if forced := os.environ.get(IO_VARIABLE):
            if forced not in _BEST_FIRST[1:]:
                raise CheckpointError(f"{IO_VARIABLE} is {forced!r}, and must be kvikio, direct or buffered")
            return Route(forced, gpu)
        proven = self.gds_mode == "Preferred" and not self._why_not(gpu, path, trial)
        return Route("gds" if proven else "direct", gpu)

    def _why_not(
        self, gpu: torch.device | None, path: Path, trial: Callable[[torch.device, Path], None]
    ) -> str:
        if gpu is None:
            return "torch finds no CUDA device"
        key = (path.stat().st_dev, gpu, trial)
        if key not in self._causes:
            try:
                trial(gpu, path)
                self._causes[key] = ""
            except Exception as error:
                # A full disk says nothing about GDS. A library that does not load has no errno.
                if isinstance(error, OSError) and error.errno:
                    raise
                self._causes[key] = gds.cause_of(error)
                logger.info("GPUDirect Storage does not work at %s: %s", path, self._causes[key])
        return self._causes[key]

    def pacer(self, route: Route, directory: Path, size: int, *, writing: bool) -> Pacer:
        """For moving `size` bytes through the lane buffers. It knows the rates of earlier calls."""
        if route.uses_kvikio or size < SMALLEST:
            return Pacer(route.pace)
        return self._pacers.setdefault((directory.stat().st_dev, route, writing), Pacer(DEEP, SHALLOW))

    def memory_stage(
        self, route: Route, work: Callable[[int, Task], None], lanes: int = LANES
    ) -> Stage[Task]:
        """For copying and hashing. Threads beyond the cores would keep the disk's threads waiting for one."""
        return self._stage(route, "memory", min(lanes, usable_cores()), work)

    def disk_stage(self, route: Route, work: Callable[[int, Task], None], lanes: int = LANES) -> Stage[Task]:
        return self._stage(route, "disk", lanes, work)

    def _stage(self, route: Route, name: str, threads: int, work: Callable[[int, Task], None]) -> Stage[Task]:
        def begin(index: int) -> None:
            self.streams.enter(route.gpu, (name, index))

        return Stage(threads, begin, torch.inference_mode()(work))

    def lane_buffers(self, route: Route, largest: int) -> list[Buffer]:
        """One buffer for each slot, for transfers of at most `largest` bytes."""
        if route.uses_kvikio:
            size = min(largest, route.chunk)
            return [idle_device_buffer(size, route.gpu or _CPU) for _ in range(route.buffers)]
        if not self._lane_buffers:
            self._lane_buffers = [HostBuffer(route.chunk) for _ in range(route.buffers)]
        for buffer in self._lane_buffers:
            buffer.pin_for(route.gpu)
        return list(self._lane_buffers)

    def release(self) -> None:
        self._lane_buffers = []
        self.snapshots.kept = None
