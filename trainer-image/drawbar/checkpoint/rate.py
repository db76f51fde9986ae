"""How fast a folder takes and gives back data, with nothing else to do."""

import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from drawbar.checkpoint import disk
from drawbar.checkpoint.lanes import CHUNK, LANES, chunks, in_lanes


class Rate(NamedTuple):
    """In bytes a second."""

    write: float
    read: float
    io: str


class Traffic:
    """Moves `size` bytes of noise to or from a file, in `lanes` transfers of `chunk` bytes at a time."""

    def __init__(self, size: int, lanes: int, chunk: int) -> None:
        self._size, self._chunk = size, chunk
        self._buffers = [disk.allocate(chunk) for _ in range(lanes)]
        for memory in self._buffers:
            # Storage that compresses would make light work of zeros.
            memory[:] = os.urandom(len(memory))

    def write(self, path: Path) -> None:
        with disk.created(path, self._size) as file:
            self._move(file.write)

    def read(self, path: Path) -> str:
        """Returns the name of the route that the data took."""
        with disk.opened(path.parent, path.name, self._size) as file:
            if sys.platform == "linux":
                os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            self._move(file.read)
        return file.io

    def _move(self, transfer: Callable[[memoryview, int, int], None]) -> None:
        def lane(index: int, tasks: Iterator[tuple[int, int]]) -> None:
            for offset, count in tasks:
                transfer(self._buffers[index], count, offset)

        in_lanes(chunks(self._size, self._chunk), lane, len(self._buffers))


def measure_rate(
    directory: str | os.PathLike[str], size: int = 256 << 20, lanes: int = LANES, chunk: int = CHUNK
) -> Rate:
    """Writes, syncs and reads back a scratch file."""
    path = Path(directory) / f".drawbar-rate-{secrets.token_hex(4)}"
    traffic = Traffic(size, lanes, chunk)
    try:
        began = time.perf_counter()
        traffic.write(path)
        written = time.perf_counter()
        io = traffic.read(path)
        return Rate(size / (written - began), size / (time.perf_counter() - written), io)
    finally:
        path.unlink(missing_ok=True)
