"""Keeps the memory for a background save's copy of a shard, on the GPU or the host."""

import logging
import math

import torch

from drawbar.checkpoint import cuda
from drawbar.checkpoint.buffers import Buffer, DeviceBuffer, HostBuffer, idle_device_buffer
from drawbar.checkpoint.room import needed_for_copy

logger = logging.getLogger(__name__)

# Memory that a snapshot must leave free on a GPU.
_GPU_RESERVE = 2 << 30
# It saves starting again when a few plain values grow.
_SLACK = 1 << 20


class Snapshots:
    """Each method gives a buffer of at least `size` bytes, or None if there is no room for one."""

    def __init__(self, always_allowed: int) -> None:
        self.kept: Buffer | None = None
        self.lacking = ""  # why the latest request got no buffer, in words
        self._always_allowed = always_allowed
        self._has_warned = False

    def for_kvikio(self, gpu: torch.device | None, size: int, host_room: int | None) -> Buffer | None:
        self.lacking, device = "", gpu or torch.device("cpu")
        if self._is_on(device, size):
            return self.kept
        if gpu is None:
            kind, shortfall = "host", self._shortfall(size, host_room)
        else:
            kind, shortfall = "GPU", size + _SLACK + _GPU_RESERVE - cuda.spare_memory(gpu)
        if shortfall > 0:
            self.lacking = _in_words(shortfall, kind)
            return None
        return self._on(device, size)

    def for_host_io(
        self, gpu: torch.device | None, size: int, host_room: int | None, prefer_gpu: bool
    ) -> Buffer | None:
        self.lacking = ""
        if gpu is not None and prefer_gpu and self._gpu_has_plenty(gpu, size):
            return self._on(gpu, size)
        if not isinstance(self.kept, HostBuffer) or len(self.kept.tensor) < size:
            shortfall = self._shortfall(size, host_room)
            # Given up, its memory would go to torch's cache, and never count as spare again.
            if shortfall and gpu and self._is_on(gpu, size) and cuda.spare_memory(gpu) >= _GPU_RESERVE:
                return self.kept
            self.kept = None
            if shortfall:
                self.lacking = _in_words(shortfall, "host")
                return None
            self.kept = HostBuffer(size + _SLACK)
        self.kept.pin_for(gpu)
        return self.kept

    def warn_once(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("Training waits for saves: this rank needs %s for a copy", self.lacking)

    def _is_on(self, device: torch.device, size: int) -> bool:
        kept = self.kept
        return isinstance(kept, DeviceBuffer) and kept.tensor.device == device and len(kept.tensor) >= size

    def _on(self, device: torch.device, size: int) -> Buffer | None:
        if not self._is_on(device, size):
            self.kept = None  # or there would be two for a moment
            self.kept = idle_device_buffer(size + _SLACK, device)
        return self.kept

    def _gpu_has_plenty(self, gpu: torch.device, size: int) -> bool:
        """Whether, with a snapshot on it, as much stays free as the process holds."""
        # Pinning is slow, so a snapshot that has gone to the host stays there.
        if isinstance(self.kept, HostBuffer):
            return False
        more = 0 if self._is_on(gpu, size) else size
        return cuda.spare_memory(gpu) - more >= max(_GPU_RESERVE, cuda.held_memory(gpu) + more)

    def _shortfall(self, size: int, host_room: int | None) -> int:
        if host_room is None or size <= self._always_allowed:
            return 0
        given_up = len(self.kept.tensor) if isinstance(self.kept, HostBuffer) else 0
        return max(0, needed_for_copy(size) - given_up - host_room)


def _in_words(shortfall: int, kind: str) -> str:
    # Rounded up, so that it is enough and never 0.00.
    return f"{math.ceil(shortfall * 100 / 2**30) / 100:.2f} GiB more {kind} memory"
