"""Runs transfers side by side, so that one lane copies or hashes while another waits for the disk."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Task = TypeVar("Task")

LANES = 4
CHUNK = 8 << 20


class Meter:
    """A count of bytes that any thread may raise or read."""

    def __init__(self) -> None:
        self.total = 0
        self._lock = threading.Lock()

    def add(self, count: int) -> None:
        with self._lock:
            self.total += count


def chunks(size: int, chunk: int = CHUNK) -> list[tuple[int, int]]:
    """The offset and size of each transfer."""
    return [(offset, min(chunk, size - offset)) for offset in range(0, size, chunk)]


def in_lanes(tasks: Iterable[Task], lane: Callable[[int, Iterator[Task]], None], lanes: int = LANES) -> None:
    """Calls `lane(index, tasks)` in each of several threads, which take the tasks in order between them.

    After an error no task is begun, and the error is raised once no thread is running any more. These are
    plain threads because an executor takes no work once the main thread has ended, as it may mid-save.
    """
    waiting = list(tasks)[::-1]
    errors: list[BaseException] = []

    def take() -> Iterator[Task]:
        while not errors:
            try:
                task = waiting.pop()
            except IndexError:
                return
            yield task

    def work(index: int) -> None:
        try:
            lane(index, take())
        except BaseException as error:
            errors.append(error)

    started = []
    try:
        for index in range(min(lanes, len(waiting))):
            thread = threading.Thread(target=work, args=(index,), name=f"drawbar-lane-{index}")
            thread.start()
            started.append(thread)
        for thread in started:
            thread.join()
    except BaseException as interruption:
        errors.insert(0, interruption)
        for thread in started:
            thread.join()
    if errors:
        raise errors[0]
