"""Ways to cut into a save or a load."""

import itertools
import signal
import threading
from contextlib import contextmanager
from unittest import mock

import pytest


@contextmanager
def at_call(owner, name, act, number=0):
    """Acts before a call of that name. Yields a list that then holds what `act` returned."""
    real, calls, results = getattr(owner, name), itertools.count(), []

    def call(*arguments, **options):
        if next(calls) == number:
            results.append(act())
        return real(*arguments, **options)

    with mock.patch.object(owner, name, call):
        yield results


@contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@contextmanager
def in_a_handler(function):
    """Yields a function with which another thread has the main one run `function`, and waits for that."""
    entered, left = threading.Event(), threading.Event()

    def handle(*_):
        if not entered.is_set():
            entered.set()
            try:
                function()
            finally:
                left.set()

    def send():
        # Python sleeps through a signal that comes just as it is about to wait for a lock.
        while not left.wait(0.02):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGURG)

    with handling(signal.SIGURG, handle):
        yield send


@contextmanager
def interruptible():
    """Yields a function with which another thread interrupts the block, as Ctrl-C would."""

    def ctrl_c():
        raise KeyboardInterrupt

    with in_a_handler(ctrl_c) as interrupt, pytest.raises(KeyboardInterrupt):
        yield interrupt
