"""How ranks agree on the step of a barrier, with no message per step.

A rank with a wish opens a round in the rendezvous store, where a thread of every other rank looks a
few times a second. Each votes for the next step boundary that its training has not passed, and training
may not pass that boundary until the round is decided. The latest boundary wins. The threads vote even
while training is blocked in a collective, so a rank that waits at a boundary cannot deadlock the rest.
"""

import threading
import time
from collections.abc import Callable

from torch._C._distributed_c10d import Store

from drawbar import link
from drawbar.run.wishes import NOTHING, Vote, Wish, decide
from drawbar_api import wire

POLL_SECONDS = 0.1
_POLLS_PER_SECOND = 10_000  # that the store gets from all ranks together, at most
_PULSE_SECONDS = 0.5
_ROUND_SECONDS = 30 * 60


class Agreement:
    def __init__(self, store: Store, size: int, wish: Callable[[], Wish], agent: link.Link) -> None:
        self._store, self._size, self._wish, self._agent = store, size, wish, agent
        self._poll = max(POLL_SECONDS, size / _POLLS_PER_SECOND)
        self._changed = threading.Condition()
        self._wake = threading.Event()
        self._round = 0
        self._passed: int | None = None  # the last boundary that training went past; None before the restore
        self._bid: int | None = None
        self._decision: Vote | None = None
        self._error: Exception | None = None
        self._closed = False
        self._pulsed_at, self._beats, self._pulse = 0.0, 0, 0
        self._thread = threading.Thread(target=self._serve, name="drawbar-agreement", daemon=True)
        self._thread.start()

    def start_at(self, step: int) -> None:
        self._passed = step

    def reach(self, step: int) -> Wish | None:
        """What all ranks do at this boundary. Unless that is None, call `done` after doing it."""
        with self._changed:
            if self._bid is None and self._decision is None and self._wish() != NOTHING:
                self._bid = step
                self._wake.set()
            while self._bid is not None and self._error is None:
                self._changed.wait()
            if self._error is not None:
                raise RuntimeError(f"lost the connection to a peer: {self._error}") from self._error
            self._passed = step
            return self._decision.wish if self._decision and self._decision.step == step else None

    def done(self) -> None:
        with self._changed:
            self._decision = None

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join(5)

    def _serve(self) -> None:
        try:
            while not self._closed:
                self._share_pulse()
                if (bid := self._take_bid()) is not None:
                    decision = self._vote(Vote(bid, self._wish()))
                    with self._changed:
                        self._bid, self._decision = None, decision
                        self._changed.notify()
                self._wake.wait(self._poll)
                self._wake.clear()
        except Exception as error:
            with self._changed:
                self._error = error
                self._changed.notify()

    def _take_bid(self) -> int | None:
        opened = self._store.check([f"{self._round}/count"])
        with self._changed:
            free = self._bid is None and self._decision is None
            if free and self._passed is not None and (opened or self._wish() != NOTHING):
                self._bid = self._passed + 1
            return self._bid

    def _vote(self, vote: Vote) -> Vote | None:
        store, key = self._store, f"{self._round}/"
        store.append(key + "votes", wire.encode(vote).decode())  # type: ignore[attr-defined]
        if store.add(key + "count", 1) == self._size:
            votes = [wire.decode(Vote, line) for line in store.get(key + "votes").splitlines()]
            store.set(key + "decision", wire.encode(decide(votes)).decode())
            for name in ("votes", "count", "decision"):  # all have voted, so all are done with these
                store.delete_key(f"{self._round - 1}/{name}")
        # Not `store.wait`: a thread that is inside torch when Python exits aborts the process.
        pause, deadline = self._poll / 100, time.monotonic() + _ROUND_SECONDS
        while not store.check([key + "decision"]):
            if self._closed:
                return None
            if time.monotonic() > deadline:
                raise TimeoutError(f"some rank has not voted in {_ROUND_SECONDS} s")
            time.sleep(pause)
            pause = min(pause * 1.3, self._poll / 5)
            self._share_pulse()
        self._round += 1
        return wire.decode(Vote, store.get(key + "decision"))

    def _share_pulse(self) -> None:
        """A rank that waits for a peer's slow save is not hung, and its own agent has to know."""
        now = time.monotonic()
        if not self._agent.connected or now - self._pulsed_at < max(_PULSE_SECONDS, 2 * self._poll):
            return
        beats = self._agent.beats
        pulse = self._store.add("pulse", int(beats != self._beats))
        if pulse != self._pulse:
            self._agent.peer_beats += 1
        self._pulsed_at, self._beats, self._pulse = now, beats, pulse


class Alone:
    """The agreement of one rank with itself."""

    def __init__(self, wish: Callable[[], Wish]) -> None:
        self._wish = wish

    def reach(self, step: int) -> Wish | None:
        return self._wish()

    def start_at(self, step: int) -> None: ...

    def done(self) -> None: ...

    def close(self) -> None: ...
