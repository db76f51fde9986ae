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


def measure_rate(
    directory: str | os.PathLike[str], size: int = 256 << 20, lanes: int = LANES, chunk: int = CHUNK
) -> Rate:
    """Writes, syncs and reads back a scratch file."""
    path = Path(directory) / f".drawbar-rate-{secrets.token_hex(4)}"
    buffers = [disk.allocate(chunk) for _ in range(lanes)]
    for memory in buffers:
        # Storage that compresses would make light work of zeros.
        memory[:] = os.urandom(len(memory))

    def move_all(transfer: Callable[[memoryview, int, int], None]) -> None:
        def lane(index: int, tasks: Iterator[tuple[int, int]]) -> None:
            for offset, count in tasks:
                transfer(buffers[index], count, offset)

        in_lanes(chunks(size, chunk), lane, lanes)

    try:
        began = time.perf_counter()
        with disk.created(path, size) as file:
            move_all(file.write)
        written = time.perf_counter()
        with disk.opened(path.parent, path.name, size) as file:
            if sys.platform == "linux":
                os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            move_all(file.read)
        return Rate(size / (written - began), size / (time.perf_counter() - written), file.io)
    finally:
        path.unlink(missing_ok=True)
