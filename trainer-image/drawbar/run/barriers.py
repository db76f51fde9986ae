"""Honours each of the operator's barriers once, and tells the agent how it ended."""

import threading

from drawbar import link
from drawbar.run.record import MAX_BARRIERS
from drawbar_api import wire


class Barriers:
    def __init__(self, agent: link.Link) -> None:
        self._agent = agent
        self._taken: set[str] = set()  # the same on every rank at every boundary
        self._outcomes: dict[str, wire.BarrierOutcome] = {}
        self._lock = threading.Lock()

    def wanted(self) -> tuple[str, ...]:
        barrier = self._agent.orders.barrier
        return (barrier.id,) if barrier and barrier.id not in self._taken else ()

    def take(self, ids: tuple[str, ...]) -> tuple[str, ...]:
        """Those of `ids` that have not been taken before."""
        new = tuple(each for each in ids if each not in self._taken)
        self._taken.update(new)
        return new

    def answer(self, ids: tuple[str, ...], step: int, error: str = "") -> None:
        with self._lock:
            self._taken.update(ids)
            self._outcomes.update({each: wire.BarrierOutcome(each, step, error) for each in ids})
        self.publish()

    def echo(self, ids: tuple[str, ...], step: int) -> tuple[wire.BarrierOutcome, ...]:
        """For the manifest of a save that answers `ids`."""
        with self._lock:
            earlier = [outcome for outcome in self._outcomes.values() if not outcome.error]
        return (*earlier, *(wire.BarrierOutcome(each, step) for each in ids))[-MAX_BARRIERS:]

    def publish(self) -> None:
        with self._lock:
            if self._outcomes:
                asked = self._agent.orders.barrier
                latest = next(reversed(self._outcomes.values()))
                self._agent.update(barrier=self._outcomes.get(asked.id, latest) if asked else latest)
