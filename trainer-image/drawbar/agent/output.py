"""The agent's standard output: the ranks' lines, whole and unmixed, and its own.

One thread writes. A slow reader of the log holds up the ranks that flood it, and never the agent.
"""

import contextlib
import os
import select
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

LONGEST_LINE = 64 * 1024  # bytes; a longer one is broken up
TAIL_BYTES = 16 * 1024

_writer = ThreadPoolExecutor(1)


def write_stdout(data: bytes) -> None:
    view = memoryview(data)
    with contextlib.suppress(OSError):  # training goes on with nobody reading
        while view:
            select.select([], [1], [])
            view = view[os.write(1, view) :]


def log(message: str) -> None:
    _writer.submit(write_stdout, f"drawbar: {message}\n".encode(errors="replace"))


def flush(timeout: float | None) -> None:
    """For the end, when the last lines of processes that have gone may still be on their way."""
    deadline = time.monotonic() + 2
    while Relay.open and time.monotonic() < deadline:
        time.sleep(0.002)
    with contextlib.suppress(TimeoutError):
        _writer.submit(write_stdout, b"").result(timeout)


def whole_lines(pending: bytes) -> tuple[bytes, bytes]:
    """What can be written now, and the rest. A progress bar's carriage return ends a line too."""
    end = max(pending.rfind(b"\n"), pending.rfind(b"\r", 0, -1)) + 1
    lines, rest = pending[:end], pending[end:]
    if len(rest) >= LONGEST_LINE:
        lines, rest = pending + b"\n", b""
    return lines.replace(b"\r\n", b"\n").replace(b"\r", b"\n"), rest


def prefixed(prefix: bytes, lines: bytes) -> bytes:
    return prefix + lines[:-1].replace(b"\n", b"\n" + prefix) + b"\n" if lines else b""


class Relay:
    """Copies one pipe to the log until its last writer has gone, and keeps the end."""

    open: ClassVar[set["Relay"]] = set()

    def __init__(self, pipe: int, prefix: str, write: Callable[[bytes], None] = write_stdout) -> None:
        self._write = write
        self.last_heard = time.monotonic()
        self._heard = (0, b"")  # bytes in all, and the last of them
        self.open.add(self)
        threading.Thread(target=self._copy, args=(pipe, prefix.encode()), daemon=True).start()

    @property
    def received(self) -> int:
        return self._heard[0]

    def since(self, position: int) -> str:
        """As much as is kept of what came after `received` was `position`."""
        received, tail = self._heard
        return tail[max(0, len(tail) - (received - position)) :].decode(errors="replace")

    def is_drained(self) -> bool:
        return self not in self.open

    def _copy(self, pipe: int, prefix: bytes) -> None:
        rest = b""
        while chunk := os.read(pipe, LONGEST_LINE):
            self.last_heard = time.monotonic()
            self._heard = self.received + len(chunk), (self._heard[1] + chunk)[-TAIL_BYTES:]
            lines, rest = whole_lines(rest + chunk)
            if lines:
                _writer.submit(self._write, prefixed(prefix, lines)).result()
        os.close(pipe)
        if rest:
            _writer.submit(self._write, prefixed(prefix, rest.rstrip(b"\r") + b"\n"))
        self.open.discard(self)
