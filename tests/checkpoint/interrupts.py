import signal
import threading
from contextlib import contextmanager

import pytest


@contextmanager
def interruptible():
    """Yields a function with which another thread interrupts the block, as Ctrl-C would."""
    handled = threading.Event()

    def handle(*_):
        if not handled.is_set():
            handled.set()
            raise KeyboardInterrupt

    def interrupt():
        # Python sleeps through a signal that comes just as it is about to wait for a lock.
        while not handled.wait(0.02):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGURG)

    previous = signal.signal(signal.SIGURG, handle)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield interrupt
    finally:
        signal.signal(signal.SIGURG, previous)
