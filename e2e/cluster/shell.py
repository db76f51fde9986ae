"""Running programs, waiting for conditions, and telling the user what is going on."""

import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class ClusterError(RuntimeError):
    """The cluster, or a program that it needs, failed."""


class Unavailable(ClusterError):
    """No cluster can start on this machine."""


def run(*command: object, check: bool = True, **options: Any) -> subprocess.CompletedProcess[str]:
    """Runs a program to its end. Unlike CalledProcessError, a failure shows what the program said."""
    words = [str(word) for word in command]
    if options.get("input") is None:
        options.setdefault("stdin", subprocess.DEVNULL)
    result = subprocess.run(words, capture_output=True, text=True, errors="replace", **options)
    if check and result.returncode:
        said = f"{result.stdout[-3000:]}{result.stderr[-3000:]}"
        raise ClusterError(f"{shlex.join(words)} exited with {result.returncode}:\n{said}")
    return result


def wait_for(describe: str, predicate: Callable[[], T | None], timeout: float = 120) -> T:
    """Returns the first true value that `predicate` gives, or raises TimeoutError."""
    deadline = time.monotonic() + timeout
    pause = 0.02
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {describe}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return value


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def step(doing: str) -> Iterator[None]:
    say(f"{doing} ...")
    started = time.monotonic()
    yield
    say(f"{doing}: done in {time.monotonic() - started:.1f} s")
