"""The memory through which data passes between tensors and files."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from drawbar.checkpoint import cuda, disk
from drawbar.checkpoint.checksums import BLOCK, checksums, dot64_weights, hexadecimal, summers
from drawbar.checkpoint.lanes import chunks

# Widening to 64 bits doubles the data, so a GPU sums this much at a time.
_SUMMED_AT_ONCE = 8 * BLOCK


class HostBuffer:
    """Aligned for O_DIRECT."""

    def __init__(self, size: int) -> None:
        self._memory = disk.allocate(size)
        self.tensor = torch.frombuffer(self._memory, dtype=torch.uint8)
        self._pinned = False

    def pin_for(self, gpu: torch.device | None) -> None:
        if gpu is not None and not self._pinned:
            cuda.pin(self.tensor, self._memory, gpu)
            self._pinned = True

    def memory(self, start: int, size: int) -> Any:
        return self._memory[start : start + disk.aligned(size)]

    def checksums(self, start: int, size: int, algorithm: str) -> str:
        return checksums(self._memory[start : start + size], algorithm)

    def summers(self, size: int, stride: int, algorithm: str) -> list[Callable[[], str]]:
        return summers(self._memory[:size], stride, algorithm)


class DeviceBuffer:
    """For kvikio. It lies on the tensors' own device, which also computes the checksums: always dot64."""

    def __init__(self, size: int, device: torch.device) -> None:
        # cuFile is slower at an address that is not aligned.
        room = torch.empty(disk.aligned(size) + disk.ALIGNMENT, dtype=torch.uint8, device=device)
        skip = -room.data_ptr() % disk.ALIGNMENT
        self.tensor = room[skip : skip + disk.aligned(size)]
        self._weights = _weights_on(device)

    def memory(self, start: int, size: int) -> Any:
        part = self.tensor[start : start + disk.aligned(size)]
        return part.numpy() if part.is_cpu else part

    def checksums(self, start: int, size: int, algorithm: str) -> str:
        end = start + size + -size % 4
        self.tensor[start + size : end].zero_()
        sums = []
        for part in self.tensor[start:end].split(_SUMMED_AT_ONCE):
            words = part.view(torch.int32).to(torch.int64)
            whole = len(words) - len(words) % len(self._weights)
            sums.append(words[:whole].view(-1, len(self._weights)).mul_(self._weights).sum(1))
            if rest := len(words) - whole:
                sums.append(words[whole:].mul_(self._weights[:rest]).sum(0, keepdim=True))
        return hexadecimal(torch.cat(sums).tolist())

    def summers(self, size: int, stride: int, algorithm: str) -> list[Callable[[], str]]:
        return [functools.partial(self.checksums, *part, algorithm) for part in chunks(size, stride)]


Buffer = HostBuffer | DeviceBuffer


def idle_device_buffer(size: int, device: torch.device) -> DeviceBuffer:
    buffer = DeviceBuffer(size, device)
    # The allocator may hand out memory that queued kernels still use.
    cuda.finish_queued_work([buffer.tensor])
    return buffer


@functools.cache
def _weights_on(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(dot64_weights()).to(device)
