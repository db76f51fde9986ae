"""The threads of saves in the background."""

import threading
from collections.abc import Callable


class SaveThread(threading.Thread):
    def __init__(self, finish: Callable[[], None], copied: threading.Event) -> None:
        super().__init__(target=finish, name="drawbar-save")
        self._copied, self._ended = copied, threading.Event()

    def run(self) -> None:
        try:
            super().run()
        finally:
            self._copied.set()
            self._ended.set()

    @property
    def runs_elsewhere(self) -> bool:
        """False in a forked child, and in the future's callbacks, where a wait would never end."""
        # Not is_alive: a join that Ctrl-C has interrupted takes the thread for ended.
        return self is not threading.current_thread() and self in threading.enumerate()

    def wait_for_copy(self) -> None:
        if self.runs_elsewhere:
            self._copied.wait()

    def wait(self) -> None:
        if self.runs_elsewhere:
            self._ended.wait()
            self.join()


def wait_for_all_copies() -> None:
    for thread in threading.enumerate():
        if isinstance(thread, SaveThread):
            thread.wait_for_copy()
