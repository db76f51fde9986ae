"""Time in which the agent was running. A frozen container or a suspended laptop is no hang."""

import time

TICK_SECONDS = 0.2
_LONGEST_GAP = 2.5 * TICK_SECONDS


class Stopwatch:
    """Must be read at least once a tick."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def __call__(self) -> float:
        previous, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - previous, _LONGEST_GAP)
        return self._seconds
