"""What happens between two steps, on every rank alike: saves, barriers and stops."""

import dataclasses
import time
from typing import Any

from drawbar import checkpoint, link
from drawbar.run.agreement import Agreement, Alone
from drawbar.run.barriers import Barriers
from drawbar.run.meter import Meter
from drawbar.run.peers import Peers
from drawbar.run.process import Sigterm
from drawbar.run.record import KEY, Record
from drawbar.run.restore import Restored
from drawbar.run.saver import Saver
from drawbar.run.settings import Settings
from drawbar.run.state import State
from drawbar.run.wishes import NOTHING, Wish, combine
from drawbar.signs import FatalError, activity


class Boundary:
    """`begin`, `cross` and `settle` return True when the ranks have agreed to stop, and have saved."""

    def __init__(
        self, settings: Settings, peers: Peers, state: State, meter: Meter, sigterm: Sigterm
    ) -> None:
        self._settings, self._peers, self._state = settings, peers, state
        self._meter, self._sigterm = meter, sigterm
        self._agent = link.current()
        self._every_steps = 0  # as agreed, which may lag behind the settings
        self._restored = Restored()
        self.barriers = Barriers(self._agent)
        self.saver = Saver(settings, peers, state, self.barriers) if settings.at_start else None
        self.agreement = (
            Agreement(peers.open_store(), peers.size, self._wish, self._agent)
            if peers.size > 1
            else Alone(self._wish)
        )

    def begin(self, restored: Restored) -> bool:
        self._restored = restored
        for outcome in restored.record.barriers:
            self._answer_unsaved((outcome.id,), outcome.step)
        wish = combine(self._peers.gather(self._wish()))
        if self.saver and not restored.commit and not wish.stop:
            wish = dataclasses.replace(wish, barriers=())  # they wait for a step that is worth saving
        stop = self._act(wish, {}, last=False)
        self.agreement.start_at(restored.step)
        return stop

    def cross(self, metadata: dict[str, Any]) -> bool:
        if self.saver:
            self.saver.check()
        wish = self.agreement.reach(self._meter.step)
        stop = self._act(wish or NOTHING, metadata, last=False)
        if wish is not None:
            self.agreement.done()
        return stop

    def settle(self, metadata: dict[str, Any]) -> bool:
        """After the last step: sees it committed, and deals with wishes that no later step would."""
        self._meter.collect(wait=True)
        self._wait_for_save()
        stop = self._act(combine(self._peers.gather(self._wish())), metadata, last=True)
        if not stop and self.saver and self.unsaved():
            raise checkpoint.CheckpointError(f"the last step was not saved: {self.saver.error}")
        return stop

    def _wish(self) -> Wish:
        orders = self._agent.orders
        stop = self._sigterm.received or orders.terminating or bool(orders.barrier and orders.barrier.stop)
        save, every_steps = False, None
        # Clocks differ, and agents hear of an edit at different times, so rank 0 alone speaks of these.
        if self._peers.rank == 0 and self.saver and (live := self._settings.live):
            save = self.saver.due()
            if (live.every_steps or 0) != self._every_steps:
                every_steps = live.every_steps or 0
        return Wish(self.barriers.wanted(), stop, save, every_steps, self._meter.not_finite)

    def _act(self, wish: Wish, metadata: dict[str, Any], last: bool) -> bool:
        step = self._meter.step
        _require_finite(wish.not_finite)
        if wish.every_steps is not None:
            self._every_steps = wish.every_steps
        barriers = self.barriers.take(wish.barriers)
        periodic = self._every_steps and step % self._every_steps == 0
        if self.saver is None:
            self.barriers.answer(barriers, step, "" if wish.stop else "the job has no spec.checkpoint")
        elif barriers or wish.stop or wish.save or periodic or last:
            self._wait_for_save()
            if self.unsaved():
                self._save(metadata, barriers, background=not (wish.stop or last))
            else:
                self._answer_unsaved(barriers, step)
        return wish.stop

    def unsaved(self) -> bool:
        commit = self.saver.commit if self.saver else None
        return self._meter.step != (commit.step if commit else self._restored.step)

    def _answer_unsaved(self, barriers: tuple[str, ...], step: int) -> None:
        """With the checkpoint that is already there."""
        if barriers and self.saver:
            self._agent.update(commit=self.saver.commit)
            self.barriers.answer(barriers, step)

    def _wait_for_save(self) -> None:
        if self.saver:
            began = time.perf_counter()
            self.saver.wait()
            self._meter.saving_seconds += time.perf_counter() - began

    def _save(self, metadata: dict[str, Any], barriers: tuple[str, ...], background: bool) -> None:
        assert self.saver is not None
        meter, began = self._meter, time.perf_counter()
        meter.collect(wait=True)
        with activity("saving"):
            problem = meter.not_finite
            if not problem and (name := self._state.first_weight_not_finite()):
                problem = f"the weight {name} is not finite after step {meter.step}"
            _require_finite(next(filter(None, self._peers.gather(problem)), ""))
            record = Record(
                self._restored.record.job_uid,
                meter.kept_seconds,
                self.barriers.echo(barriers, meter.step),
                self.saver.rewound_to,
            )
            self.saver.save(meter.step, {**metadata, KEY: record.to_json()}, barriers, background)
        if not background:
            self.saver.wait()
        meter.saving_seconds += time.perf_counter() - began


def _require_finite(problem: str) -> None:
    if problem:
        raise FatalError("LossNotFinite", f"{problem}; no checkpoint holds it")
