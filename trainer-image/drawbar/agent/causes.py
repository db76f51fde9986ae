"""Why ranks ended, from their exit codes, last lines and stacks. No I/O and no clock."""

import dataclasses
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field

from drawbar.link import RankState
from drawbar_api import wire

_PEER_LOST = re.compile(
    r"gloo/transport|Gloo connectFullMesh failed|Connection closed by peer|Dist(Network|Store|Backend)Error"
    r"|ncclRemoteError|NCCL communicator was aborted|Watchdog caught collective operation timeout"
    r"|lost the connection to a peer"
)
_OWN_NETWORK_FAULT = "server socket has failed to listen"
_LOADER_KILLED = re.compile(r"Killed|DataLoader worker .* exited unexpectedly")
_NO_MEMORY = re.compile(
    r"CUDA out of memory|CUDA error: out of memory|OutOfMemoryError|can't allocate memory|\bMemoryError"
)
_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: )?((?:\w+\.)*[A-Z]\w*(?:: .*)?)$", re.MULTILINE)
_TRACEBACK = "Traceback (most recent call last)"
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
# Where a rank blocks when it waits for its peers. DDP reduces inside the backward pass.
_WAITS = re.compile(r"/torch/(distributed/|nn/parallel/|autograd/graph\.py)|/drawbar/run/(agreement|peers)")
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3|^<frozen ")


@dataclass(frozen=True)
class Exit:
    code: int  # minus the number for a signal
    time: float
    after_oom_kill: bool = False  # the kernel had just killed something in this cgroup

    @property
    def as_in_a_shell(self) -> int:
        return self.code if self.code >= 0 else 128 - self.code


@dataclass(frozen=True)
class Rank:
    """What the agent knows of one rank."""

    number: int
    state: RankState = field(default_factory=RankState)
    exit: Exit | None = None  # only if it ended by itself, and not by the agent's SIGKILL
    tail: str = ""
    start_failure: wire.Failure | None = None
    suspended: bool = False  # by SIGSTOP or a debugger
    stack: str = ""


def first_cause(ranks: Sequence[Rank]) -> wire.Failure | None:
    failures = filter(None, map(_failure, ranks))
    return min(
        failures, key=lambda failure: (not failure.fatal, failure.secondary, failure.time), default=None
    )


def _failure(rank: Rank) -> wire.Failure | None:
    code = rank.exit.as_in_a_shell if rank.exit else None
    if rank.start_failure:
        return dataclasses.replace(rank.start_failure, rank=rank.number)
    if rank.state.failure:
        return dataclasses.replace(rank.state.failure, rank=rank.number, exit_code=code, log_tail=rank.tail)
    if rank.exit is None or not code or rank.state.stopped:
        return None
    reason, what = _describe(rank.exit, rank.tail)
    last_output = rank.tail[-2 * wire.MAX_LOG_TAIL :]
    lost_a_peer = (
        reason != "OutOfMemory"
        and code != 128 + signal.SIGKILL
        and _PEER_LOST.search(last_output) is not None
        and _OWN_NETWORK_FAULT not in last_output
    )
    message = f"rank {rank.number} {what}"
    return wire.Failure(reason, message, rank.exit.time, rank.number, code, rank.tail, secondary=lost_a_peer)


def _describe(end: Exit, tail: str) -> tuple[str, str]:
    traceback = tail.rpartition(_TRACEBACK)[2] if _TRACEBACK in tail else ""
    found = _EXCEPTION.search(traceback)
    exception = f": {found[1].strip()}" if found else ""
    # A shell turns the signal into 137, and a data loader raises when its worker is the victim.
    killed = end.code in (-signal.SIGKILL, 128 + signal.SIGKILL) or _LOADER_KILLED.search(exception)
    if killed and end.after_oom_kill:
        return "OutOfMemory", "was killed for going over the memory limit"
    if not killed and _NO_MEMORY.search(exception or tail[-500:]):
        return "OutOfMemory", f"ran out of memory{exception}"
    if end.code < 0:
        known = {number.value: number.name for number in signal.Signals}
        return "Killed", f"was killed by {known.get(-end.code, f'signal {-end.code}')}"
    return "ExitCode", f"exited with code {end.code}{exception if end.code == 1 else ''}"


def stall(reason: str, what: str, ranks: Sequence[Rank], now: float) -> wire.Failure:
    """Names the rank that the others most likely wait for."""
    living = [rank for rank in ranks if rank.exit is None] or ranks
    rank = min(
        living, key=lambda r: (not r.suspended, _is_waiting(r), not r.state.timed, r.state.collectives or 0)
    )
    frames = _main_frames(rank.stack)
    message = f"rank {rank.number} {what}"
    if rank.suspended:
        message += ": its process is stopped, as by SIGSTOP"
    elif frames:
        file, line, function = next((frame for frame in frames if not _LIBRARY.search(frame[0])), frames[0])
        doing = "waits for other ranks" if _is_waiting(rank) else "is"
        message += f": it {doing} in {function} ({file}:{line})"
    # The end of a tail is what is kept, and a stack has its innermost frames first.
    tail = rank.tail if not frames else _main_thread(rank.stack)[: wire.MAX_LOG_TAIL]
    waiting, entered = _is_waiting(rank), rank.state.collectives
    return wire.Failure(reason, message, now, rank.number, None, tail, waiting, collectives=entered)


def _main_thread(stack: str) -> str:
    """faulthandler lists the oldest thread last."""
    return stack.strip().rpartition("\n\n")[2]


def _main_frames(stack: str) -> list[tuple[str, str, str]]:
    return _FRAME.findall(_main_thread(stack))


def _is_waiting(rank: Rank) -> bool:
    frames = [file for file, _, _ in _main_frames(rank.stack) if not file.endswith("/threading.py")]
    return not rank.suspended and bool(frames) and _WAITS.search(frames[0]) is not None
