"""ASCII text from one rank to another.

Not by collectives: in gloo's, only the neighbours of a dead rank notice, and the others wait on. Each
function here starts a transfer and returns the function that finishes it, which may raise `RankLost`.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist

from drawbar.checkpoint.errors import RankLost

# A receiver must know the size in advance, so the first part has a fixed one. Most messages fit in it.
_FIRST = 4096
_DIGITS = 16


def send(group: dist.ProcessGroup, rank: int, text: str) -> Callable[[], None]:
    data = bytearray(f"{len(text):0{_DIGITS}}{text}".ljust(_FIRST), "ascii")
    waits = [_start(group.send, part, rank) for part in (data[:_FIRST], data[_FIRST:]) if part]

    def finish() -> None:
        for wait in waits:
            wait()

    return finish


def expect(group: dist.ProcessGroup, rank: int) -> Callable[[], str]:
    first = bytearray(_FIRST)
    wait = _start(group.recv, first, rank)

    def finish() -> str:
        wait()
        end = _DIGITS + int(first[:_DIGITS])
        if rest := bytearray(max(0, end - _FIRST)):
            _start(group.recv, rest, rank)()
        return (first + rest)[_DIGITS:end].decode()

    return finish


def _start(operation: Callable[..., dist.Work], data: bytearray, rank: int) -> Callable[[], None]:
    work: dist.Work | RuntimeError
    try:
        work = operation([torch.frombuffer(data, dtype=torch.uint8)], rank, 0)
    except RuntimeError as error:
        work = error

    def wait() -> None:
        try:
            if isinstance(work, RuntimeError):
                raise work
            work.wait()
        except RuntimeError as error:
            raise RankLost(f"rank {rank} died or stopped answering: {error}") from error

    return wait
