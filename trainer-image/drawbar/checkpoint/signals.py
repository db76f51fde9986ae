"""Keeps signal handlers from cutting into the ranks' messages, which would leave them out of step.

Python runs a handler as soon as a wait for another rank returns, so it would nearly always cut in there.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import TypeVar

from drawbar.checkpoint.errors import CheckpointError

T = TypeVar("T")
Handler = Callable[[int, FrameType | None], object]

_SIGNALS = signal.valid_signals()
_sigaction = ctypes.CDLL(None).sigaction


class _Hold:
    def __init__(self) -> None:
        self.pid: int | None = os.getpid()
        self.handlers: dict[int, Handler] = {}
        self.arrived: dict[int, FrameType | None] = {}
        self.interruptible = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.pid != os.getpid():  # a child has inherited this, or a framework has put it back
            self.handlers[number](number, frame)
        else:
            self.arrived[number] = frame
            self.interrupt_if_due()

    def interrupt_if_due(self) -> None:
        due = self.interruptible and signal.SIGINT in self.arrived
        if due and self.handlers[signal.SIGINT] is signal.default_int_handler:
            self.interruptible = False
            del self.arrived[signal.SIGINT]
            raise KeyboardInterrupt

    def end(self) -> None:
        self.pid = None
        with ExitStack() as stack:  # a handler that raises must not keep the others from running
            for number, frame in reversed(self.arrived.items()):
                stack.callback(self.handlers[number], number, frame)
            self.arrived.clear()
            for number, handler in self.handlers.items():
                if signal.getsignal(number) is self:
                    _swap_in(number, handler)


def _swap_in(number: int, handler: Handler) -> None:
    """`signal.signal` alone would also undo what was set on top of Python's handler, as by faulthandler."""
    action = ctypes.create_string_buffer(512)  # opaque, and smaller on any system
    _sigaction(number, None, action)
    signal.signal(number, handler)
    _sigaction(number, action, None)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def held() -> Iterator[None]:
    """Python's handlers run when the block ends, once for each signal that has come."""
    hold = _Hold()
    try:
        for number in _SIGNALS if _on_main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                hold.handlers[number] = handler
                _swap_in(number, hold)
        yield
    finally:
        hold.end()


@contextmanager
def interruptible() -> Iterator[None]:
    """Lets Ctrl-C through the hold, if it has Python's own handler."""
    hold = signal.getsignal(signal.SIGINT)
    if not isinstance(hold, _Hold) or not _on_main_thread():
        yield
        return
    try:
        hold.interruptible = True
        hold.interrupt_if_due()
        yield
    finally:
        hold.interruptible = False


def unless_interrupted(work: Callable[[], T]) -> T:
    """Ctrl-C fails `work` as an error would, of which all ranks hear. It is raised when the hold ends."""
    try:
        with interruptible():
            return work()
    except KeyboardInterrupt:
        if not isinstance(hold := signal.getsignal(signal.SIGINT), _Hold):
            raise
        hold.arrived[signal.SIGINT] = None
        raise CheckpointError("interrupted by Ctrl-C") from None
