"""The messages between a rank and its agent, over a socket that the rank inherits.

The agent sends `Orders`: once before the rank starts, then at each change. The rank sends its whole
`RankState` at each change, and after every step a line that holds only the step's number, which costs
one system call and outlives a SIGKILL. A rank never waits for its agent: what does not fit into the
socket is dropped, and the next state makes up for it. Standard library only.
"""

import contextlib
import dataclasses
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from drawbar_api import wire

LINK_ENV = "DRAWBAR_LINK"
STOPPED_EXIT_CODE = 75  # EX_TEMPFAIL: the rank stopped as planned, with training unfinished
STACKS_SIGNAL = signal.SIGRTMIN + 5 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2  # logs stacks
SAMPLE_SECONDS = 0.25
MAX_LINE_BYTES = 64 * 1024


@dataclass(frozen=True)
class Orders:
    checkpointing: wire.Checkpointing | None = None
    barrier: wire.Barrier | None = None  # the operator's
    terminating: bool = False  # the agent got SIGTERM: commit and stop


@dataclass(frozen=True)
class RankState:
    # Between "attached" and "detached" the rank is inside `with Run(...)`, and answers barriers.
    run: str = "absent"
    activity: str = ""
    pulse: int = 0  # changes while this rank, or a peer that it waits for, moves bytes or says it is alive
    collectives: int | None = None  # entered so far: in a hang, the rank with the fewest is the cause
    resumed: wire.Resumed | None = None
    progress: wire.Progress | None = None  # `tokens_per_second` is this rank's; `since_step` is unset
    commit: wire.Commit | None = None
    barrier: wire.BarrierOutcome | None = None
    save_error: str = ""
    stopped: bool = False  # the ranks agreed to stop and their save is over: this one is leaving
    failure: wire.Failure | None = None  # always fatal
    timed: bool = False  # outside a Run, the rank does work that gives signs of life
    save_blocked: str = ""


def address(end: socket.socket) -> str:
    """For `LINK_ENV`. The inode tells a rank's own children that the number is not theirs."""
    return f"{end.fileno()}:{os.fstat(end.fileno()).st_ino}"


class RankReader:
    """The agent's end: feed it what arrives, and read `state`."""

    def __init__(self) -> None:
        self.state = RankState()
        self._partial = b""

    def feed(self, data: bytes) -> None:
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial = partial[:MAX_LINE_BYTES]
        step = -1
        for line in lines:
            if line.isdigit() and len(line) < 16:
                step = int(line)
            else:
                # The user's code shares the socket, so garbage is possible and must not end the agent.
                with contextlib.suppress(wire.WireError):
                    self.state, step = wire.decode(RankState, line), -1
        if step >= 0:
            progress = dataclasses.replace(self.state.progress or wire.Progress(step), step=step)
            self.state = dataclasses.replace(self.state, progress=progress)


class Link:
    """The rank's end. With no socket it only keeps the state, so callers need no second path."""

    def __init__(self, end: socket.socket | None) -> None:
        self.state = RankState()
        self.orders = Orders()
        self.beats = 0  # of this rank's own work
        self.peer_beats = 0
        self._socket = end
        self._lock = threading.RLock()
        self._samplers: list[Callable[[], None]] = []
        self._step: int | None = None
        self._unsent = self._received = b""
        self._stale = False
        if end is not None:
            end.setblocking(False)
            self._receive(end)
            threading.Thread(target=self._serve, args=(end,), name="drawbar-link", daemon=True).start()

    @property
    def connected(self) -> bool:
        return self._socket is not None

    def update(self, **changes: Any) -> None:
        with self._lock:
            state = dataclasses.replace(self.state, **changes)
            if state != self.state:
                self.state, self._stale = state, True
            self._send()

    def step(self, step: int) -> None:
        with self._lock:
            self._step = step
            if self._unsent:
                self._stale = True
            else:
                self._unsent = b"%d\n" % step
            self._send()

    def flush(self, seconds: float = 2) -> None:
        """Before the process ends: wait a little for room in the socket."""
        deadline = time.monotonic() + seconds
        while self.connected and (self._unsent or self._stale) and time.monotonic() < deadline:
            time.sleep(0.005)
            self.update()

    @contextlib.contextmanager
    def sampling(self, sampler: Callable[[], None]) -> Iterator[None]:
        """Calls `sampler` a few times a second, off the training thread."""
        self._samplers.append(sampler)
        try:
            yield
        finally:
            self._samplers.remove(sampler)

    def _send(self) -> None:
        while self._socket is not None and (self._unsent or self._stale):
            if not self._unsent:
                state = self.state
                # A sample may be older than the last step line, and the step must never go back.
                if state.progress and self._step is not None:
                    progress = dataclasses.replace(state.progress, step=self._step)
                    state = dataclasses.replace(state, progress=progress)
                self._unsent, self._stale = wire.encode(state), False
            try:
                self._unsent = self._unsent[self._socket.send(self._unsent, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                return
            except OSError:
                self._socket = None

    def _receive(self, end: socket.socket) -> bool:
        try:
            data = end.recv(1 << 20)
        except BlockingIOError:
            return True
        except OSError:
            return False
        *lines, self._received = (self._received + data).split(b"\n")
        if lines:
            self.orders = wire.decode(Orders, lines[-1])
        return bool(data)

    def _serve(self, end: socket.socket) -> None:
        poller = select.poll()
        poller.register(end, select.POLLIN)
        while not poller.poll(SAMPLE_SECONDS * 1000) or self._receive(end):
            for sampler in list(self._samplers):
                sampler()
            self.update(pulse=self.beats + self.peer_beats)


_links: dict[int, Link] = {}


def current() -> Link:
    """This process's link. A child forked after it was opened, such as a loader's worker, gets none."""
    pid = os.getpid()
    if pid not in _links:
        _links[pid] = Link(None if _links else _inherited())
    return _links[pid]


def _inherited() -> socket.socket | None:
    try:
        number, inode = map(int, os.environ.get(LINK_ENV, "").split(":"))
        return socket.socket(fileno=os.dup(number)) if os.fstat(number).st_ino == inode else None
    except (ValueError, OSError):
        return None
