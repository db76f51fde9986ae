"""What a `Run` changes or checks in its process."""

import contextlib
import faulthandler
import os
import signal
import threading
from types import FrameType

import torch

from drawbar import link
from drawbar_api import names


class Sigterm:
    """Turns SIGTERM into a request to stop. Only the main thread can do that."""

    def __init__(self) -> None:
        self.received = False
        self._pid: int | None = os.getpid()
        self._installed = threading.current_thread() is threading.main_thread()
        if self._installed:
            self._previous = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL

    def close(self) -> None:
        self._pid = None
        if self._installed and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._previous)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._pid:
            self.received = True
        else:  # a child has inherited the handler, or a framework has put it back after the run
            signal.signal(number, self._previous)
            signal.raise_signal(number)


def offer_stacks() -> None:
    with contextlib.suppress(OSError, ValueError):
        faulthandler.register(link.STACKS_SIGNAL, file=2, all_threads=True)


def require_gpus() -> None:
    """Not fatal: the fault is probably the node's."""
    asked = os.environ.get(names.GPUS_ENV, "0") != "0" and os.environ.get(names.SIMULATED_GPUS_ENV) != "1"
    if asked and not torch.cuda.is_available():
        raise RuntimeError("the job asked for GPUs, but torch finds no CUDA device")
