"""Linux's process controls: adopting orphans, dying with a parent, and ending a whole tree."""

import contextlib
import ctypes
import os
import signal
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from drawbar.memory import CGROUPS, PROC, counters, memory_cgroups

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_PF_EXITING = 0x4
_prctl = ctypes.CDLL(None, use_errno=True).prctl


class Process(NamedTuple):
    pid: int
    parent: int
    state: str
    dying: bool

    @property
    def stopped(self) -> bool:
        return self.state in "Tt"


def adopt_orphans() -> None:
    """A descendant whose parent dies becomes our child, so that not even a daemon gets away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def die_with(parent: int, number: int = signal.SIGKILL) -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(128 + number)


def set_name(name: str) -> None:
    _prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def inspect(pid: int) -> Process | None:
    try:
        # The name comes first, in brackets, and may hold anything.
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    kill_pending = int(fields[28]) & 1 << signal.SIGKILL - 1
    return Process(
        pid, int(fields[1]), fields[0].decode(), bool(int(fields[6]) & _PF_EXITING or kill_pending)
    )


def descendants(root: int, sparing: Collection[int] = ()) -> list[int]:
    """Parents come before their children. Those in `sparing` are left out, with all below them."""
    children = defaultdict(list)
    with os.scandir("/proc") as entries:
        for entry in entries:
            if entry.name.isdigit() and (process := inspect(int(entry.name))) and process.pid not in sparing:
                children[process.parent].append(process.pid)
    found = children.pop(root, [])
    for pid in found:
        found.extend(children.pop(pid, []))
    return found


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def group_exists(leader: int) -> bool:
    try:
        os.killpg(leader, 0)
    except OSError:
        return False
    return True


def catches(pid: int, number: int) -> bool:
    with contextlib.suppress(OSError):
        mask = Path(f"/proc/{pid}/status").read_bytes().rpartition(b"SigCgt:")[2].split()[0]
        return bool(int(mask, 16) >> number - 1 & 1)
    return False


def kill_descendants(sparing: Collection[int] = ()) -> list[int]:
    """Returns those that it found. One may fork as it is killed: reap, and repeat until there are none."""
    found = descendants(os.getpid(), sparing)
    for pid in found:
        send(pid, signal.SIGKILL)
    return found


def end_descendants(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while kill_descendants() and time.monotonic() < deadline:
        time.sleep(0.005)
        list(reap())


def reap() -> Iterator[tuple[int, int]]:
    """Each child that has ended, with its exit code, or minus the signal that killed it."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def oom_kills(cgroups: Path = CGROUPS, membership: Path = PROC / "self/cgroup") -> int:
    """How many processes the kernel has killed in our cgroup for lack of memory; 0 if it does not say."""
    for folder in memory_cgroups(cgroups, membership):
        for name in ("memory.events", "memory.oom_control"):
            with contextlib.suppress(OSError, KeyError):
                return counters(folder / name)["oom_kill"]
    return 0
