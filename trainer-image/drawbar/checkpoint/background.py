"""The threads of saves in the background."""

import os
import threading
from collections.abc import Callable

# Not from threading.enumerate, under whose lock a signal handler could start no thread.
_unfinished: set["SaveThread"] = set()
os.register_at_fork(after_in_child=_unfinished.clear)


class SaveThread(threading.Thread):
    def __init__(self, finish: Callable[[], None], copied: threading.Event) -> None:
        super().__init__(target=finish, name="drawbar-save")
        self._copied, self._ended = copied, threading.Event()
        _unfinished.add(self)

    def run(self) -> None:
        try:
            super().run()
        finally:
            _unfinished.discard(self)
            self._copied.set()
            self._ended.set()

    @property
    def runs_elsewhere(self) -> bool:
        """False in a forked child, and in the future's callbacks, where a wait would never end."""
        return self in _unfinished and self.ident not in (None, threading.get_ident())

    def wait_for_copy(self) -> None:
        if self.runs_elsewhere and not self._copied.is_set():
            self._copied.wait()

    def wait(self) -> None:
        # Not by the join alone: one that Ctrl-C has interrupted takes the thread for ended.
        if self.runs_elsewhere:
            self._ended.wait()
        if self._ended.is_set():
            self.join()


def wait_for_all_copies() -> None:
    for thread in _unfinished.copy():
        thread.wait_for_copy()
