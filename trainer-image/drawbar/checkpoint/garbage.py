"""Keeps Python's cycle collector out of the stages that make a few objects for each tensor."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def not_collected(*, unless: bool = False) -> Iterator[None]:
    """Those objects would set off passes over all of torch's, doubling the cost of 10,000 small tensors.

    `unless` is for stages that run a framework's code, whose garbage may hold whole tensors.
    """
    # Only who found it running may stop it: otherwise two threads could leave it stopped for good.
    paused = gc.isenabled() and not unless
    if paused:
        gc.disable()
    try:
        yield
    finally:
        if paused:
            gc.enable()
