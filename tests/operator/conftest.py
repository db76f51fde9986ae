"""Runs `async def` tests, on a clock that jumps ahead whenever every task sleeps.

A module that waits for real sockets sets `REAL_TIME`.
"""

import asyncio
import inspect
import selectors
import time

import pytest


def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    run = asyncio.run if getattr(pyfuncitem.module, "REAL_TIME", False) else _run_in_virtual_time
    run(test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}))
    return True


class _Impatient(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for ever"
        self.now += timeout
        return super().select(0)


def _run_in_virtual_time(coroutine):
    clock, epoch = _Impatient(), time.time()
    runner = asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock))
    with pytest.MonkeyPatch.context() as patch, runner:
        patch.setattr(time, "monotonic", lambda: 1000 + clock.now)
        patch.setattr(time, "time", lambda: epoch + clock.now)
        runner.run(coroutine)
