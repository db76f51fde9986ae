"""Files and memory fit for O_DIRECT, which moves data with no copy through the page cache."""

import ctypes
import errno
import fcntl
import mmap
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from drawbar.checkpoint.errors import Damaged

ALIGNMENT = 4096
_O_DIRECT: int = getattr(os, "O_DIRECT", 0)
_MADV_WIPEONFORK = 18


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def allocate(size: int) -> memoryview:
    """Page-aligned memory, which costs nothing until it is touched."""
    memory = mmap.mmap(-1, max(aligned(size), ALIGNMENT), flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        # Huge pages make long DMA segments. Without the wipe, each forked data loader worker would keep
        # its own copy of a buffer as soon as we filled it again.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with suppress(OSError):
                memory.madvise(advice)
    return memoryview(memory)


class File:
    """An open file that uses O_DIRECT unless the file system refuses it. Threads may share it."""

    def __init__(self, path: Path, descriptor: int, direct: bool) -> None:
        self.path = path
        self.descriptor = descriptor
        self.direct = direct and _O_DIRECT != 0 and self._set_flags(_O_DIRECT)

    @property
    def io(self) -> str:
        return "direct" if self.direct else "buffered"

    def write(self, memory: memoryview, size: int, offset: int) -> None:
        """Writes whole pages: `created` cuts off the excess."""
        done = 0
        while done < aligned(size):
            done += self._transfer(memory[done : aligned(size)], offset + done, writing=True)
        if not self.direct and sys.platform == "linux":
            # This starts the write-back now, instead of leaving it all to the final sync.
            os.posix_fadvise(self.descriptor, offset, done, os.POSIX_FADV_DONTNEED)

    def read(self, memory: memoryview, size: int, offset: int) -> None:
        done = 0
        while done < size:
            count = self._transfer(memory[done : aligned(size)], offset + done, writing=False)
            if count == 0:
                raise Damaged(f"{self.path} ends early, at byte {offset + done}")
            done += count

    def _transfer(self, memory: memoryview, offset: int, writing: bool) -> int:
        was_direct = self.direct
        try:
            return (os.pwritev if writing else os.preadv)(self.descriptor, [memory], offset)
        except OSError as error:
            # Some file systems accept the flag, and then refuse the transfer.
            if error.errno != errno.EINVAL or not was_direct:
                raise OSError(error.errno, error.strerror, str(self.path)) from None
        self._set_flags(0)
        self.direct = False
        return self._transfer(memory, offset, writing)

    def _set_flags(self, flags: int) -> bool:
        try:
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, flags)
        except OSError:
            return False
        return True


@contextmanager
def created(path: Path, size: int, direct: bool = True) -> Iterator[File]:
    """A new file, which has exactly this size and is synced when the block ends."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        _reserve(path, descriptor, aligned(size))
        yield File(path, descriptor, direct)
        os.ftruncate(descriptor, size)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _reserve(path: Path, descriptor: int, size: int) -> None:
    """Finds a full disk before any work is done, and lets writes proceed side by side."""
    if sys.platform != "linux":
        return
    # Not posix_fallocate: where the file system lacks the call, that one writes to every block instead.
    fallocate = ctypes.CDLL(None, use_errno=True).fallocate
    failed = fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))
    if failed and (code := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        raise OSError(code, os.strerror(code), str(path))


@contextmanager
def opened(folder: Path, name: str, size: int | None = None, direct: bool = True) -> Iterator[File]:
    """A regular file of the checkpoint in `folder`, reached through no link."""
    path = folder
    for part in name.split("/"):
        path /= part
        try:
            status = path.lstat()
        except (FileNotFoundError, NotADirectoryError):
            # A folder that is gone altogether, or not mounted, says nothing about the checkpoint.
            folder.stat()
            raise Damaged(f"{folder / name} is missing") from None
        if stat.S_ISLNK(status.st_mode):
            raise Damaged(f"{path} is a link, and a checkpoint holds none")
    if not stat.S_ISREG(status.st_mode):
        raise Damaged(f"{path} is not a regular file")
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        # Over NFS, only an open file's size is sure to be fresh.
        if size is not None and (actual := os.fstat(descriptor).st_size) != size:
            raise Damaged(f"{path} has {actual:,} bytes, and should have {size:,}")
        yield File(path, descriptor, direct)
    finally:
        os.close(descriptor)
