"""All that only a GPU can run: streams, pinned memory and the trial of GDS in this process."""

import logging
import os
import weakref
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch

from drawbar.checkpoint import gds
from drawbar.checkpoint.lanes import in_lanes

logger = logging.getLogger(__name__)

# cudaHostRegisterPortable: pinned for every device of the process.
_PORTABLE = 1


def main_gpu(tensors: Iterable[torch.Tensor]) -> torch.device | None:
    """The GPU that holds the most of these tensors' bytes."""
    sizes: Counter[torch.device] = Counter()
    for tensor in tensors:
        if tensor.is_cuda:
            sizes[tensor.device] += tensor.nbytes
    return max(sizes, key=sizes.__getitem__, default=None)


def current_gpu() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


def finish_queued_work(tensors: Iterable[torch.Tensor]) -> None:
    """Waits for every stream, as any of them may still be writing or reading the tensors."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)


def spare_memory(gpu: torch.device) -> int:
    """torch's cache does not count as spare: it is what the training needs at its peak."""
    free, total = torch.cuda.mem_get_info(gpu)
    if not _allocator_keeps_count():
        return free
    return min(free, int(total * torch.cuda.get_per_process_memory_fraction(gpu)) - held_memory(gpu))


def held_memory(gpu: torch.device) -> int:
    if _allocator_keeps_count():
        # memory_reserved would first flatten and sort all of the allocator's figures.
        return int(torch.cuda.memory_stats_as_nested_dict(gpu)["reserved_bytes"]["all"]["current"])
    free, total = torch.cuda.mem_get_info(gpu)
    return total - free


def _allocator_keeps_count() -> bool:
    """One that a script plugs in, such as RMM's, raises when asked."""
    return torch.cuda.get_allocator_backend() != "pluggable"


def pin(buffer: torch.Tensor, memory: memoryview, gpu: torch.device) -> None:
    """Pins in place, for as long as `buffer` lives. torch's allocator would round up to a power of two."""

    def register(*_: object) -> None:
        torch.cuda.set_device(gpu)
        if status := int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, _PORTABLE)):
            logger.warning("CUDA error %d in pinning %d bytes: copies will be slower", status, buffer.nbytes)
        else:
            weakref.finalize(buffer, _unpin, buffer.data_ptr(), memory, gpu, os.getpid()).atexit = False

    # CUDA remembers a failure in the thread that met it, where the next kernel launch would raise it.
    in_lanes([None], register)


def _unpin(address: int, memory: memoryview, gpu: torch.device, owner: int) -> None:
    """`memory` is only here to stay mapped until now. A forked child must not touch CUDA."""
    if os.getpid() == owner:
        with torch.cuda.device(gpu):
            torch.cuda.cudart().cudaHostUnregister(address)


class Streams:
    """A stream for each lane, so that copies run beside the training's kernels."""

    def __init__(self) -> None:
        self._streams: dict[tuple[torch.device, object], torch.cuda.Stream] = {}

    def enter(self, gpu: torch.device | None, lane: object) -> None:
        """Makes the lane's stream current for the rest of this thread's life."""
        if gpu is not None:
            # A new thread starts on GPU 0, where it would create a context.
            torch.cuda.set_device(gpu)
            if (gpu, lane) not in self._streams:
                self._streams[gpu, lane] = torch.cuda.Stream(gpu)
            torch.cuda.set_stream(self._streams[gpu, lane])


def drain(gpu: torch.device | None) -> None:
    """Waits for this thread's stream. Neither the disk nor kvikio is ordered with it."""
    if gpu is not None:
        torch.cuda.current_stream(gpu).synchronize()


def try_writing(gpu: torch.device, directory: Path) -> None:
    source = torch.frombuffer(bytearray(os.urandom(gds.TRIAL_BYTES)), dtype=torch.uint8).to(gpu)
    target = torch.zeros_like(source)
    torch.cuda.synchronize(gpu)
    gds.forbid_fallbacks()
    gds.round_trip(directory, source, target)


def try_reading(gpu: torch.device, path: Path) -> None:
    """For a volume that may be read-only. The checksums will vouch for the data."""
    size = min(gds.TRIAL_BYTES, path.stat().st_size)
    target = torch.empty(size, dtype=torch.uint8, device=gpu)
    torch.cuda.synchronize(gpu)
    gds.forbid_fallbacks()
    with gds.kvikio_file(path, writing=False, gds=True) as file:
        file.read(target, size, 0)
