"""A real agent process, and the operator's end of its line."""

import contextlib
import dataclasses
import os
import re
import socket
import subprocess
import sys
import textwrap
import threading
import time

from drawbar.agent import processes
from drawbar_api import names, wire

PATIENCE = 90

# Speaks for a Run without torch, so that a test of the agent starts in milliseconds.
RUN = """
import os, sys, time
from drawbar import link
from drawbar_api import wire
me, rank = link.current(), int(os.environ["RANK"])
def attach(step=0):
    me.update(run="attached", resumed=wire.Resumed(step), progress=wire.Progress(step, total_steps=100))
def until(condition):
    while not condition():
        time.sleep(0.01)
"""


def wait_for(condition, explain=str):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.005)
    return value


def is_alive(pid):
    process = processes.inspect(pid)
    return process is not None and process.state != "Z"


def python(code, *, with_run=False):
    return (sys.executable, "-c", (RUN if with_run else "") + textwrap.dedent(code))


class Worker:
    def __init__(self, folder, env=None, tls=None, prefix=(), stdout=None, start=("-m", "drawbar.agent")):
        folder.mkdir(exist_ok=True)
        self.folder, self.tls = folder, tls
        self.reports, self.tokens = [], []
        self.directive = wire.Directive()
        self.connection = None
        self._sending = threading.Lock()
        (folder / "token").write_text("first\n")
        if tls:
            self.listener = socket.create_server(("127.0.0.1", 0))
            address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        else:
            self.listener = socket.create_server(str(folder / "s"), family=socket.AF_UNIX)
            address = f"unix:{folder / 's'}"
        threading.Thread(target=self._serve, daemon=True).start()
        variables = {names.OPERATOR_ENV: address, names.TOKEN_FILE_ENV: str(folder / "token")}
        inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        with (folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, "-P", *start],
                env=inherited | variables | (env or {}),
                cwd=folder,
                stdout=stdout or log,
                stderr=log,
            )

    def _serve(self):
        while self.listener.fileno() >= 0:
            with contextlib.suppress(OSError, StopIteration):
                connection = self.listener.accept()[0]
                connection = self.tls.wrap_socket(connection, server_side=True) if self.tls else connection
                with connection, connection.makefile("rb") as lines:
                    self.tokens.append(wire.decode(wire.Hello, next(lines)).token)
                    self.connection = connection
                    self.direct()
                    for line in lines:
                        assert len(line) <= wire.MAX_REPORT_BYTES
                        self.reports.append(wire.decode(wire.Report, line))

    def direct(self, **changes):
        with self._sending, contextlib.suppress(OSError):
            self.directive = dataclasses.replace(self.directive, **changes)
            if self.connection:
                self.connection.sendall(wire.encode(self.directive))

    def hang_up(self):
        socket.socket.shutdown(self.connection, socket.SHUT_RDWR)

    def prepare(self, command, ranks=1, preload=(), train=None, **changes):
        revision = str(time.monotonic())
        self.direct(program=wire.Program(revision, tuple(command), ranks, preload, train), **changes)
        return self.report(lambda report: report.prepared == revision)

    def begin(self, worker=0, workers=1, port=None):
        number = self.reports[-1].attempt + 1
        self.direct(attempt=wire.Attempt(number, worker, workers, "127.0.0.1", port or self.reports[-1].port))
        return self.report(lambda report: report.attempt == number)

    def start(self, command, **options):
        self.prepare(command, **options)
        return self.begin()

    def run(self, command, **options):
        self.start(command, **options)
        return self.final()

    def report(self, condition):
        return wait_for(
            lambda: self.reports and condition(report := self.reports[-1]) and report,
            lambda: f"{self.reports[-1:]}\n{self.log[-5000:]}",
        )

    def final(self):
        return self.report(lambda report: report.state not in ("Idle", "Running"))

    def stepping(self):
        return self.report(lambda r: r.progress and r.resumed and r.progress.step > r.resumed.step)

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def printed(self, pattern, count=1):
        """The last `count` matches, once there are as many."""
        return wait_for(
            lambda: len(found := re.findall(pattern, self.log, re.MULTILINE)) >= count and found[-count:],
            lambda: self.log[-5000:],
        )

    def pid(self, rank=0, attempt=1):
        return int(self.printed(rf"rank {rank} is process (\d+)", attempt)[-1])

    def close(self):
        self.direct(exit=0)
        try:
            self.process.wait(5 if self.connection else 0)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        with contextlib.suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
