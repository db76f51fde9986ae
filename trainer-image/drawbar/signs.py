"""What a script can tell Drawbar, inside a `Run` or outside one. Standard library only."""

import contextlib
import dataclasses
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import TypeVar

from drawbar import link
from drawbar_api import names, wire

T = TypeVar("T")

TERMINATION_LOG = Path("/dev/termination-log")
_MAX_MESSAGE = 2000
_MAX_TERMINATION_BYTES = 4096  # Kubernetes cuts off the rest


class FatalError(Exception):
    """Fails the job with no restart, if nothing catches it. `reason` is one CamelCase word."""

    def __init__(self, reason: str, message: str) -> None:
        if not re.fullmatch(r"[A-Z][A-Za-z0-9]{0,63}", reason):
            raise ValueError(f"the reason must be one CamelCase word, such as BadData, not {reason!r}")
        super().__init__(reason, message)
        self.reason, self.message = reason, message
        if not isinstance(sys.excepthook, _Hook):
            sys.excepthook = _Hook(sys.excepthook)

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}"


class _Hook:
    def __init__(self, previous: Callable[..., object]) -> None:
        self.previous = previous

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, FatalError):
            report_fatal(error)
        self.previous(kind, error, trace)


def report_fatal(error: FatalError) -> None:
    rank = os.environ.get("RANK", "")
    failure = wire.Failure(
        error.reason,
        error.message[:_MAX_MESSAGE],
        time.time(),
        rank=int(rank) if rank.isdecimal() else None,
        fatal=True,
    )
    agent = link.current()
    agent.update(failure=failure)
    agent.flush()
    if not agent.connected and names.ATTEMPT_ENV in os.environ and TERMINATION_LOG.exists():
        # With no agent, the container's termination message is the one way to reach the operator.
        with contextlib.suppress(OSError):
            while len(wire.encode(failure)) > _MAX_TERMINATION_BYTES:
                failure = dataclasses.replace(failure, message=failure.message[:-100])
            TERMINATION_LOG.write_bytes(wire.encode(failure))


def alive() -> None:
    """Says that long work between steps is getting on, so that it is not taken for a hang."""
    link.current().beats += 1


def getting_on(items: Iterable[T]) -> Iterator[T]:
    """The items, each with a sign of life."""
    for item in items:
        alive()
        yield item


@contextlib.contextmanager
def timed(on: bool = True) -> Iterator[None]:
    """Outside a `Run`, has the agent end the attempt if signs of life stop for too long."""
    agent = link.current()
    outer = agent.state.timed
    agent.update(timed=on)
    try:
        yield
    finally:
        agent.update(timed=outer)


@contextlib.contextmanager
def activity(text: str, watch: Callable[[], object] | None = None) -> Iterator[None]:
    """Shows `text` in the job's status meanwhile.

    For work that cannot call `alive`, `watch` is called from another thread a few times a second,
    and each new value (a file's size, say) counts as a sign of life.
    """
    agent = link.current()
    outer, seen = agent.state.activity, None

    def sample() -> None:
        nonlocal seen
        with contextlib.suppress(Exception):  # a file that is not there yet is no sign, and no error
            if watch is not None and (value := watch()) != seen:
                seen = value
                alive()

    alive()
    agent.update(activity=text[:200])
    try:
        with agent.sampling(sample):
            yield
    finally:
        alive()
        agent.update(activity=outer)
