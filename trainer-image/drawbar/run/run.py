"""The object that training scripts hold."""

import contextlib
import json
import operator
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from torch import nn

from drawbar import link
from drawbar.run import process
from drawbar.run.boundary import Boundary
from drawbar.run.compute import ComputeClock
from drawbar.run.generators import Generators
from drawbar.run.meter import Meter, Number
from drawbar.run.peers import Peers
from drawbar.run.record import KEY
from drawbar.run.restore import Restored
from drawbar.run.settings import Settings, from_arguments
from drawbar.run.state import FolderCall, State
from drawbar.signs import FatalError, activity, alive, report_fatal
from drawbar_api import wire

_PATIENCE_SECONDS = 5.0  # for a save that is in flight when the script fails
_MAX_NOTE = 2000


class Run:
    """Restores `state` on entry, and saves it between steps. Every rank makes the same calls.

    `state` is anything with `state_dict` and `load_state_dict`. `save` and `load` are called on every
    rank with a folder, for a framework that writes its own files. `metadata` is JSON for the manifests.
    In a TrainingJob, `spec.checkpoint` takes the place of `directory` and the four arguments after it.
    """

    def __init__(
        self,
        *,
        directory: str | os.PathLike[str] | None = None,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        keep_last: int = 3,
        keep_every_steps: int | None = None,
        save: FolderCall | None = None,
        load: FolderCall | None = None,
        metadata: dict[str, Any] | None = None,
        **state: Any,
    ) -> None:
        self.metadata = dict(metadata or {})
        json.dumps(self.metadata)  # now, and not at the first save
        if KEY in self.metadata:
            raise ValueError(f"Run keeps its own metadata under {KEY!r}: choose another key")
        self._state = State({name: each for name, each in state.items() if each is not None}, save, load)
        self._agent = link.current()
        own = from_arguments(directory, every_steps, every_seconds, keep_last, keep_every_steps)
        self._settings = Settings(self._agent, own)
        if self._settings.at_start:
            self._state.require_saveable()
        self._restored = Restored()
        self._meter = Meter(0)
        self._cleanup = contextlib.ExitStack()
        self._generators: dict[str, Any] | None = None
        self._bytes_moved = 0
        self._publishing = threading.Lock()
        self._entered = self._open = self._in_step = self._finished = False

    @property
    def completed(self) -> int:
        """Steps done, in this attempt and before it."""
        return self._meter.step

    @property
    def directory(self) -> Path | None:
        """The job's folder, or None if nothing is saved."""
        return self._settings.directory

    @property
    def resumed_from(self) -> Path | None:
        return self._restored.path

    @property
    def restored_own(self) -> bool:
        """Whether the restored checkpoint is the job's own, and not the one that `initFrom` names."""
        return self._restored.commit is not None

    @property
    def restored_metadata(self) -> dict[str, Any]:
        return self._restored.metadata

    def __enter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a Run can be entered only once: make a new one")
        self._entered = self._open = True
        with self._closing_on_error():
            self._attach()
            self._restore()
            self._leave_if(self._boundary.begin(self._restored))
        self._begin_step()
        return self

    def steps(self, total: int) -> Iterator[int]:
        """Yields the steps left of `range(total)`. The last one is committed before the loop ends."""
        self._require_open()
        if self._in_step:  # the loop before this one was left with `break`
            self.step()
        self._meter.total_steps = total = operator.index(total)
        if self._generators is not None:
            # Whatever the script has drawn since entering, the first attempt drew before its first step.
            Generators().load_state_dict(self._generators)
        self._begin_step()
        while self.completed < total:
            self._in_step, self._generators = True, None
            yield self.completed
            if self._in_step:
                self.step()
        self._leave_if(self._boundary.settle(self.metadata))

    def step(self, total: int | None = None) -> None:
        """Ends a step, for a framework that owns its loop. `total` is for the job's status."""
        self._require_open()
        meter, self._in_step, self._generators = self._meter, False, None
        meter.total_steps = total or meter.total_steps
        self._clock.end_step()
        meter.end_step()
        self._agent.step(meter.step)
        if meter.step == self._restored.step + 1:
            self._publish()
        self._leave_if(self._boundary.cross(self.metadata))
        self._begin_step()

    def report(
        self,
        *,
        loss: Number | None = None,
        tokens: Number | None = None,
        validation_loss: Number | None = None,
    ) -> None:
        """For the job's status. `tokens` are this rank's. A `loss` that is not finite fails the job."""
        for name, value in (("loss", loss), ("tokens", tokens), ("validation_loss", validation_loss)):
            if value is not None:
                self._meter.report(name, value)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is not None or not self._open:
            self._close(error)
            if isinstance(error, SystemExit):  # its code must not give way to an abort
                self._end_group()
            return
        with self._closing_on_error():
            if self._in_step:
                self.step()
            self._leave_if(self._boundary.settle(self.metadata))
            self._finished = True
            if not self.restored_own and 0 < self._restored.step == self.completed:
                self._peers.say(
                    f"no step was made, as initFrom starts at step {self.completed}: "
                    "to train, ask for more steps in all, or set initFrom.weightsOnly"
                )
            self._part()
        if self._sigterm.received:  # too late for the ranks to agree on, and all is saved
            signal.raise_signal(signal.SIGTERM)

    def _watch(self, model: nn.Module) -> None:
        """For the integrations: checks and times a model that the framework saves by itself."""
        self._state.watched["model"] = model
        if self._peers.size > 1:
            self._clock.watch(model)
        if self._boundary.saver and self._peers.rank == 0:
            self._state.warn_of_inexact_resume()
        self._begin_step()

    def _attach(self) -> None:
        self._agent.update(run="attached")
        self._sigterm = process.Sigterm()
        self._cleanup.callback(self._sigterm.close)
        if self._agent.connected:
            process.offer_stacks()
        else:
            process.require_gpus()
        self._peers = Peers()
        self._meter = Meter(self._peers.rank)
        self._clock = ComputeClock(self._state.modules.values() if self._peers.size > 1 else ())
        self._cleanup.callback(self._clock.close)
        self._boundary = Boundary(self._settings, self._peers, self._state, self._meter, self._sigterm)
        if saver := self._boundary.saver:
            self._cleanup.callback(
                lambda: saver.close(None if self._finished else _PATIENCE_SECONDS, self._finished)
            )
        self._cleanup.callback(self._boundary.agreement.close)
        self._cleanup.enter_context(self._agent.sampling(self._sample))

    def _restore(self) -> None:
        notes: list[str] = []
        if self._boundary.saver:
            with activity("restoring"):
                self._restored, notes = self._boundary.saver.restore()
            if self._peers.rank == 0:
                self._state.warn_of_inexact_resume()
        else:
            missing = "the job has no spec.checkpoint" if self._settings.in_job else "Run has no directory="
            self._peers.say(f"nothing will be saved: {missing}")
        restored, path = self._restored, None
        self._meter.step, self._meter.kept_seconds = restored.step, restored.record.kept_seconds
        if restored.exact:
            self._generators = Generators().state_dict()
        if restored.path and self._settings.at_start:
            path = os.path.relpath(restored.path, self._settings.at_start.root)
            self._peers.say(f"resumed at step {restored.step} from {path}")
        for note in notes:
            self._peers.say(note)
        self._agent.step(restored.step)
        resumed = wire.Resumed(restored.step, path, "; ".join(notes)[:_MAX_NOTE])
        self._agent.update(resumed=resumed, progress=self._meter.progress(None))

    def _begin_step(self) -> None:
        self._meter.begin_step()
        self._clock.begin_step()

    def _sample(self) -> None:
        saver = self._boundary.saver
        if saver and saver.checkpointer.bytes_moved != self._bytes_moved:
            self._bytes_moved = saver.checkpointer.bytes_moved
            alive()
        self._boundary.barriers.publish()
        self._publish()

    def _publish(self) -> None:
        with self._publishing:  # or a slow sample could replace a newer one
            if not self._open:  # a late sample must not be inside torch when Python exits
                return
            progress = self._agent.state.progress and self._meter.progress(self._clock.seconds)
            collectives = self._peers.collectives_entered()
            self._agent.update(collectives=collectives, **({"progress": progress} if progress else {}))

    def _leave_if(self, stop: bool) -> None:
        if stop:
            self._publish()
            self._agent.update(stopped=True)
            lost = ", which was not saved" if self._boundary.saver and self._boundary.unsaved() else ""
            self._peers.say(f"stopped as planned at step {self.completed}{lost}")
            self._part()
            raise SystemExit(link.STOPPED_EXIT_CODE)

    def _part(self) -> None:
        """Rank 0 may host the store, so no rank leaves until none is using it."""
        self._publish()
        self._boundary.agreement.close()
        self._peers.gather(None)
        self._publish()  # or only the ranks that were sampled meanwhile would count that collective
        self._close(None)
        self._end_group()

    def _end_group(self) -> None:
        if self._boundary.saver and not self._boundary.saver.idle:
            return  # a save has outlasted our patience, and still talks on it
        with self._publishing:  # a sample holds the group meanwhile
            self._peers.close()

    def _close(self, error: BaseException | None) -> None:
        if isinstance(error, FatalError):
            report_fatal(error)
        if self._open:
            self._open = False
            self._cleanup.close()
            self._state.objects.clear()  # or a finished run would hold on to the model
            self._state.watched.clear()
            if self._finished:
                self._agent.update(run="detached")
            self._agent.flush()

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._close(error)
            raise

    def _require_open(self) -> None:
        if not self._open:
            raise RuntimeError("use a Run inside `with drawbar.Run(...) as run:`")
