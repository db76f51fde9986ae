"""Runs transfers side by side, so that one thread copies or hashes while another waits for the disk."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Generic, TypeVar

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

    After an error no task is begun, and the error is raised once no thread is running any more.
    """
    waiting = list(tasks)[::-1]
    crew = _Crew()
    crew.run([partial(lane, index, crew.take(waiting)) for index in range(min(lanes, len(waiting)))])


@dataclass(frozen=True)
class Stage(Generic[Task]):
    """Each of the threads calls `begin(its index)` once, and then `work(slot, task)` for its tasks."""

    threads: int
    begin: Callable[[int], None]
    work: Callable[[int, Task], None]


def in_stages(tasks: Iterable[Task], slots: int, first: Stage[Task], second: Stage[Task]) -> None:
    """Passes each task through both stages, with a slot (a buffer's number) that is its alone meanwhile.

    Lanes that do both jobs fall into step when a disk completes requests in batches: all of them then hash
    while the disk is idle. Here the disk's threads always find their next task ready. A task is drawn only
    when a slot is free for it. Errors are as for `in_lanes`.
    """
    later = iter(tasks)
    at_once = list(itertools.islice(later, slots))
    waiting, drawing = itertools.chain(at_once, later), threading.Lock()
    leaders, followers = (min(stage.threads, len(at_once)) for stage in (first, second))
    leaders_done = itertools.count(1)
    free: SimpleQueue[int | None] = SimpleQueue()
    passed: SimpleQueue[tuple[int, Task] | None] = SimpleQueue()
    for slot in range(slots):
        free.put(slot)

    def wake_everyone() -> None:
        for _ in range(max(leaders, followers)):
            free.put(None)
            passed.put(None)

    crew = _Crew(wake_everyone)

    def lead(index: int) -> None:
        first.begin(index)
        while (slot := free.get()) is not None and not crew.errors:
            with drawing:
                try:
                    task = next(waiting)
                except StopIteration:
                    break
            first.work(slot, task)
            passed.put((slot, task))
        if next(leaders_done) == leaders:
            wake_everyone()

    def follow(index: int) -> None:
        second.begin(index)
        while (handed := passed.get()) is not None and not crew.errors:
            second.work(*handed)
            free.put(handed[0])

    # The followers start first, while a core is still free to start them.
    following = [partial(follow, index) for index in range(followers)]
    crew.run(following + [partial(lead, index) for index in range(leaders)])


class _Crew:
    """Plain threads, because an executor takes no work once the main thread has ended, as it may mid-save."""

    def __init__(self, after_error: Callable[[], None] = lambda: None) -> None:
        self.errors: list[BaseException] = []
        self._after_error = after_error
        self._working = 0
        self._changed = threading.Condition()

    def take(self, waiting: list[Task]) -> Iterator[Task]:
        while not self.errors:
            try:
                task = waiting.pop()
            except IndexError:
                return
            yield task

    def run(self, jobs: Sequence[Callable[[], None]]) -> None:
        started = []
        try:
            for index, job in enumerate(jobs):
                thread = threading.Thread(target=self._work, args=(job,), name=f"drawbar-lane-{index}")
                thread.start()
                started.append(thread)
            for thread in started:
                thread.join()
        except BaseException as interruption:
            self.errors.insert(0, interruption)
            self._after_error()
            # Joining again would not do: an interrupted start or join loses track of its thread.
            with self._changed:
                self._changed.wait_for(lambda: not self._working)
        if self.errors:
            raise self.errors[0]

    def _work(self, job: Callable[[], None]) -> None:
        with self._changed:
            self._working += 1
        try:
            if not self.errors:
                job()
        except BaseException as error:
            self.errors.append(error)
            self._after_error()
        finally:
            with self._changed:
                self._working -= 1
                self._changed.notify()
