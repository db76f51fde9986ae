"""The agent's hold on the warm process: it starts one for a program, and another if that one dies."""

import asyncio
import contextlib
import dataclasses
import fcntl
import json
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable

from drawbar.agent import output, processes
from drawbar.agent.command import parse_python
from drawbar.agent.environment import program_environment
from drawbar.agent.forkserver import CONTROL_FD, PROGRAM_FD
from drawbar_api import wire

# The working folder leaves the path, so that no file of the user's is imported ahead by accident.
_START = (
    "import sys; sys.flags.safe_path or sys.path.pop(0); from drawbar.agent.forkserver import main; main({})"
)
_TRIES_WITH_IMPORTS, _TRIES = 2, 5


class WarmProcess:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.program: wire.Program | None = None
        self.pid: int | None = None
        self.ready = False
        self._on_change = on_change
        self._control: socket.socket | None = None
        self._failed_starts = 0

    def prepare(self, program: wire.Program) -> None:
        same = self.program and dataclasses.replace(self.program, revision=program.revision) == program
        self.program = program
        if not same:
            self._failed_starts = 0
            self._start(program)

    def reaped(self, code: int) -> None:
        assert self.program is not None
        self.pid = None
        self._failed_starts = 0 if self.ready else self._failed_starts + 1
        if self._failed_starts >= _TRIES:
            raise RuntimeError(f"the process that starts ranks keeps ending, with code {code}")
        importing = self._failed_starts < _TRIES_WITH_IMPORTS
        output.log(
            f"the warm process ended with code {code}; starting another{' with no imports' * (not importing)}"
        )
        self._start(self.program if importing else dataclasses.replace(self.program, preload=()))

    def fork(self, environment: dict[str, str], descriptors: list[int]) -> None:
        """If the request is lost, the descriptors' other ends see them close."""
        if self._control is not None:
            with contextlib.suppress(OSError):
                socket.send_fds(self._control, [json.dumps(environment).encode()], descriptors)

    def _start(self, program: wire.Program) -> None:
        loop = asyncio.get_running_loop()
        if self.pid is not None:
            processes.send(self.pid, signal.SIGKILL)
        if self._control is not None:
            loop.remove_reader(self._control)
            self._control.close()
        self.ready = False
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        lines, log = os.pipe()
        output.Relay(lines, "")
        # Conda's Python has no memfd_create, and an image may have no /tmp that can be written.
        with theirs, tempfile.TemporaryFile(dir="/dev/shm") as file, os.fdopen(log, "wb"):
            file.write(wire.encode(program))
            file.seek(0)
            self.pid = _spawn(
                program, {1: log, 2: log, CONTROL_FD: theirs.fileno(), PROGRAM_FD: file.fileno()}
            )
        loop.add_reader(self._control, self._hear, self._control)

    def _hear(self, control: socket.socket) -> None:
        asyncio.get_running_loop().remove_reader(control)
        with contextlib.suppress(OSError):
            self.ready = bool(control.recv(16))
        if self.ready:
            output.log("ready to start ranks")
        self._on_change()


def _spawn(program: wire.Program, descriptors: dict[int, int]) -> int:
    python = parse_python(program.command)
    # Copies with high numbers, so that putting one in its place cannot close another.
    copies = {
        number: fcntl.fcntl(source, fcntl.F_DUPFD_CLOEXEC, 10) for number, source in descriptors.items()
    }
    try:
        return os.posix_spawn(
            sys.executable,
            [sys.executable, *(python.options if python else ()), "-c", _START.format(os.getpid())],
            program_environment(program, os.environ),
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                *((os.POSIX_SPAWN_DUP2, copy, number) for number, copy in copies.items()),
            ],
        )
    finally:
        for copy in copies.values():
            os.close(copy)
