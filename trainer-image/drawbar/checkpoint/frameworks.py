"""Calls the functions with which a framework writes and reads its own files."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from drawbar.checkpoint import signals
from drawbar.checkpoint.peers import Peers

logger = logging.getLogger(__name__)


def call_to_its_end(function: Callable[[Path], object], folder: Path, peers: Peers) -> None:
    try:
        with signals.interruptible():
            result = function(folder)
            # DCP's async_save gives a future, or a pair of them.
            if isinstance(future := getattr(result, "upload_completion", result), Future):
                future.result()
    except Exception:
        if peers.size > 1:  # the others may wait for this rank in a collective, and never hear of it
            logger.exception("Rank %d failed with the framework's files in %s", peers.rank, folder)
        raise
