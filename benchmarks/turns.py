"""Times programs that take turns on a machine, whose speed may drift by a tenth within minutes."""

import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from drawbar.agent import processes


class Finished(NamedTuple):
    seconds: float  # of its own turns
    last_line: str


def in_turns(commands: Sequence[Sequence[str]], turn: float = 1) -> list[Finished]:
    """While one runs, the others are stopped, with all their descendants."""
    with ExitStack() as stack:
        programs = [stack.enter_context(closing(_turns(command, turn))) for command in commands]
        results: list = [None] * len(programs)
        while not all(results):
            results = [result or next(program) for result, program in zip(results, programs, strict=True)]
    return results


def _turns(command: Sequence[str], turn: float) -> Iterator[Finished | None]:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        began, seconds = time.perf_counter(), 0.0
        process = subprocess.Popen(command, stdout=out, stderr=err)
        exited = os.pidfd_open(process.pid)
        try:
            while not select.select([exited], [], [], turn)[0]:
                family = _stop(process.pid)
                seconds += time.perf_counter() - began
                yield None
                began = time.perf_counter()
                _send(family, signal.SIGCONT)
            seconds += time.perf_counter() - began
        except BaseException:
            _send(_family(process.pid), signal.SIGKILL)
            raise
        finally:
            os.close(exited)
            process.wait()
        out.seek(0)
        err.seek(0)
        if process.returncode:
            sys.exit(out.read() + err.read())
        yield Finished(seconds, out.read().rstrip().rpartition("\n")[2])


def _stop(pid: int) -> list[int]:
    """Looks again, since a process may fork before it is stopped."""
    stopped: list[int] = []
    while running := [each for each in _family(pid) if each not in stopped]:
        _send(running, signal.SIGSTOP)
        stopped += running
    return stopped


def _family(pid: int) -> list[int]:
    return [pid, *processes.descendants(pid)]


def _send(pids: list[int], number: int) -> None:
    for pid in pids:
        processes.send(pid, number)
