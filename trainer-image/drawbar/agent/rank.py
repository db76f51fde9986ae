"""One rank's process, and the three channels from it: its output, its link, and its launcher's notices."""

import asyncio
import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable

from drawbar import link
from drawbar.agent import causes, judge, output, processes
from drawbar.agent.forkserver import Notice
from drawbar.agent.warm import WarmProcess
from drawbar_api import wire

# Once a rank is stepping, its link is read this often, so that fast steps cost the agent nothing more.
_READ_PAUSE = 0.05


class RankProcess:
    def __init__(
        self,
        warm: WarmProcess,
        environment: dict[str, str],
        orders: link.Orders,
        prefix: str,
        on_change: Callable[[], None],
    ) -> None:
        self.number = int(environment["RANK"])
        self.pid: int | None = None
        self.never_forked = False
        self.exit: causes.Exit | None = None
        self.leaving: causes.Exit | None = None
        self._start_failure: wire.Failure | None = None
        self._suspended = self._closed = False
        self._dumped_from: int | None = None
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._reader = link.RankReader()
        self._unsent = self._partial_notice = b""
        self._sent_orders: link.Orders | None = None
        self._link, their_link = socket.socketpair()
        self._link.setblocking(False)
        self._notices, their_notices = os.pipe()
        os.set_blocking(self._notices, False)
        lines, their_lines = os.pipe()
        self.relay = output.Relay(lines, prefix)
        self.order(orders)
        theirs = [their_lines, their_link.detach(), their_notices]
        warm.fork(environment, theirs)
        for descriptor in theirs:
            os.close(descriptor)
        self._loop.add_reader(self._notices, self.read_notices)
        self._listen()

    @property
    def state(self) -> link.RankState:
        return self._reader.state

    def view(self) -> causes.Rank:
        stack = "" if self._dumped_from is None else self.relay.since(self._dumped_from)
        tail = self.relay.since(0) if self.exit or self._dumped_from is not None else ""
        return causes.Rank(
            self.number, self.state, self.exit, tail, self._start_failure, self._suspended, stack
        )

    def order(self, orders: link.Orders) -> None:
        """A script with no Run never reads its link, so only the newest orders wait for room in it."""
        if not self._unsent and orders != self._sent_orders:
            self._unsent, self._sent_orders = wire.encode(orders), orders
        if self._unsent:
            with contextlib.suppress(OSError):
                self._unsent = self._unsent[self._link.send(self._unsent, socket.MSG_NOSIGNAL) :]

    def read_notices(self) -> None:
        data = None
        with contextlib.suppress(BlockingIOError):
            while not self._closed and (data := os.read(self._notices, 1 << 16)):
                *lines, self._partial_notice = (self._partial_notice + data).split(b"\n")
                for line in lines:
                    self._note(wire.decode(Notice, line))
        if data == b"":
            self._loop.remove_reader(self._notices)
            self.never_forked = self.pid is None
        self._on_change()

    def _note(self, notice: Notice) -> None:
        if notice.pid is not None:
            self.pid = notice.pid
            output.log(f"rank {self.number} is process {self.pid}")
        self._start_failure = notice.failure or self._start_failure
        if notice.leaving is not None:
            self.leaving = causes.Exit(notice.leaving, time.time())

    def read_link(self) -> bool:
        """Returns whether more can come."""
        try:
            for _ in range(16):  # more than the socket holds, but a flood must not keep the agent here
                if not (data := self._link.recv(1 << 16)):
                    return False
                self._reader.feed(data)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return True

    def _listen(self) -> None:
        if not self._closed:
            self._loop.add_reader(self._link, self._hear)

    def _hear(self) -> None:
        self._loop.remove_reader(self._link)
        if self.read_link():
            self._loop.call_later(_READ_PAUSE * judge.has_stepped(self.state), self._listen)
        self._on_change()

    def ended(self, code: int, after_oom_kill: bool) -> None:
        self.read_link()
        when = time.time()
        if self.leaving and self.leaving.code:
            when = self.leaving.time
            # A library's threads can crash an exiting Python, and would hide the script's own failure.
            code = self.leaving.code if -code in (signal.SIGABRT, signal.SIGSEGV) else code
        self.exit = self.exit or causes.Exit(code, when, after_oom_kill)

    def is_dying(self) -> bool:
        """A large process takes a while to become a zombie, and its peers can notice first."""
        process = processes.inspect(self.pid) if self.pid and not self.exit else None
        return process is not None and process.dying

    def terminate(self, whole_group: bool) -> None:
        if self.pid and not self.exit:
            processes.send(-self.pid if whole_group else self.pid, signal.SIGTERM)

    def dump_stacks(self) -> bool:
        """Returns whether any are on their way. Under a wrapper, the Python process is a descendant."""
        if self.pid is None or self.exit:
            return False
        self._dumped_from = self.relay.received
        for pid in (self.pid, *processes.descendants(self.pid)):
            process = processes.inspect(pid)
            self._suspended |= process is not None and process.stopped
            if processes.catches(pid, link.STACKS_SIGNAL):
                if self._suspended:
                    output.log(f"rank {self.number} is stopped, as by SIGSTOP, and cannot show its stack")
                    return False
                processes.send(pid, link.STACKS_SIGNAL)
                return True
        return False

    def has_dumped(self) -> bool:
        return self.relay.received != self._dumped_from and time.monotonic() - self.relay.last_heard > 0.05

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.remove_reader(self._link)
            self._loop.remove_reader(self._notices)
            self._link.close()
            os.close(self._notices)
