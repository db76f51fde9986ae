"""GPUDirect Storage (GDS) through kvikio, and the proof that it works on a volume.

kvikio and cuFile each fall back to a copy through the host without a word. With both fallbacks off, a
transfer that succeeds went straight between the GPU and the storage. Nothing here needs torch.
"""

import ctypes
import functools
import os
import re
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from drawbar.checkpoint import disk
from drawbar.checkpoint.errors import StorageError
from drawbar.checkpoint.lanes import LANES

TRIAL_BYTES = 1 << 20
# CUFileBoolConfigParameter_t in cufile.h
_ALLOW_COMPAT_MODE, _FORCE_COMPAT_MODE = 1, 2
_PROVEN = "GDS is proven"


class GdsProof(NamedTuple):
    proven: bool
    cause: str = ""


class KvikioFile:
    """kvikio's handle on a file that `disk` has opened, and will sync. Threads may share it."""

    def __init__(self, handle: Any, path: Path) -> None:
        self._handle = handle
        self._path = path

    def write(self, memory: Any, size: int, offset: int) -> None:
        self._transfer(self._handle.pwrite, memory, disk.aligned(size), offset)

    def read(self, memory: Any, size: int, offset: int) -> None:
        self._transfer(self._handle.pread, memory, size, offset)

    def _transfer(self, operation: Any, memory: Any, size: int, offset: int) -> None:
        # Waiting here keeps the buffer and the file alive, which kvikio's future does not.
        with _kvikio_errors(self._path):
            moved = operation(memory, size, offset, task_size=disk.aligned(size)).get()
        if moved != size:
            raise StorageError(f"kvikio moved {moved:,} of {size:,} bytes at byte {offset:,} of {self._path}")


@contextmanager
def _kvikio_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, OverflowError) as error:
        raise StorageError(f"kvikio failed on {path}: {error}") from error


@contextmanager
def kvikio_file(path: Path, *, writing: bool, gds: bool) -> Iterator[KvikioFile]:
    """Through GDS or not at all if `gds`, and otherwise in kvikio's POSIX mode."""
    import kvikio
    import kvikio.defaults

    if kvikio.defaults.get("num_threads") < LANES:
        kvikio.defaults.set("num_threads", LANES)
    mode = kvikio.CompatMode.OFF if gds else kvikio.CompatMode.ON
    # A handle keeps the mode that it was opened in. "w" would throw away the space that was reserved.
    with _kvikio_errors(path), kvikio.defaults.set("compat_mode", mode):
        handle = kvikio.CuFile(str(path), "r+" if writing else "r")
    with handle:
        yield KvikioFile(handle, path)


def forbid_fallbacks() -> None:
    """Opens cuFile's driver, for this whole process, with its fallback off. Raises if that cannot be."""
    if cause := _open_driver():
        raise RuntimeError(cause)


@functools.cache
def _open_driver() -> str:
    """Returns what went wrong. Only once: after a failure, a second attempt can spin for ever."""
    import kvikio.cufile_driver
    import kvikio.defaults

    # This outranks cufile.json. The variable CUFILE_ALLOW_COMPAT_MODE would not do: cuFile 1.20 ignores it.
    if set_parameter := getattr(ctypes.CDLL("libcufile.so.0"), "cuFileSetParameterBool", None):
        for parameter in (_ALLOW_COMPAT_MODE, _FORCE_COMPAT_MODE):
            set_parameter(parameter, ctypes.c_bool(False))
    try:
        kvikio.cufile_driver.driver_open()
        may_fall_back = kvikio.cufile_driver.get("allow_compat_mode")
    except RuntimeError as error:
        # cuFile goes on to advise turning the fallback on.
        return str(error).partition(". Set allow_compat_mode")[0]
    if may_fall_back:
        return "cuFile may still copy through the host: set allow_compat_mode to false in cufile.json"
    # kvikio sends transfers below this size through the host in every mode.
    kvikio.defaults.set("gds_threshold", disk.ALIGNMENT)
    return ""


def round_trip(directory: Path, source: Any, target: Any, gds: bool = True) -> None:
    """Moves TRIAL_BYTES from one array to the other by way of a scratch file, and compares them."""
    path = directory / f".drawbar-gds-{secrets.token_hex(4)}"
    try:
        with disk.created(path, TRIAL_BYTES), kvikio_file(path, writing=True, gds=gds) as file:
            file.write(source, TRIAL_BYTES, 0)
        with kvikio_file(path, writing=False, gds=gds) as file:
            file.read(target, TRIAL_BYTES, 0)
    finally:
        path.unlink(missing_ok=True)
    if not bool((source == target).all()):
        raise RuntimeError("the data read back differs from the data written")


def cause_of(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed: install Drawbar with its extra gds-cu12 or gds-cu13"
    message = re.sub(r"KvikIO failure at: \S+ ", "", str(error))
    return " ".join(message.split()) or type(error).__name__


def prove_gds(directory: str | os.PathLike[str], timeout: float = 120) -> GdsProof:
    """Tries a round trip between the first GPU and `directory`.

    It runs in a child process, so that the caller gets no CUDA context and outlives a crash in the driver.
    """
    folder = Path(directory).absolute()
    if not folder.is_dir():
        return GdsProof(False, f"{folder} is not a folder")
    try:
        # cuFile leaves a log in the working directory.
        with tempfile.TemporaryDirectory() as scratch:
            # Not by standard output, to which cuFile prints too.
            answer = Path(scratch) / "verdict"
            answer.touch()
            child = subprocess.run(
                [sys.executable, "-m", __name__, str(folder), str(answer)],
                cwd=scratch,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=timeout,
            )
            verdict = answer.read_text("utf-8")
    except subprocess.TimeoutExpired:
        return GdsProof(False, f"the trial took more than {timeout:g} s")
    except OSError as error:
        return GdsProof(False, f"the trial could not start: {error}")
    if child.returncode or not verdict:
        last_words = child.stderr.strip().rpartition("\n")[2]
        return GdsProof(False, f"the trial crashed with status {child.returncode}: {last_words}")
    return GdsProof(True) if verdict == _PROVEN else GdsProof(False, verdict)


def _trial_with_cupy(directory: Path) -> str:
    try:
        forbid_fallbacks()
        import cupy
        import numpy

        source = cupy.asarray(numpy.frombuffer(os.urandom(TRIAL_BYTES), numpy.uint8))
        round_trip(directory, source, cupy.zeros_like(source))
    except Exception as error:
        return cause_of(error)
    return _PROVEN


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(_trial_with_cupy(Path(sys.argv[1])), "utf-8", "replace")
