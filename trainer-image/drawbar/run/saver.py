"""Saves a step, commits it to the job's folder and reports how that went."""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from drawbar import checkpoint, link, lookups
from drawbar.folder import Staging, claim, committed_steps, step_name
from drawbar.run import survey
from drawbar.run.barriers import Barriers
from drawbar.run.peers import Peers
from drawbar.run.restore import Restored, Restorer
from drawbar.run.settings import Settings, claimant
from drawbar.run.state import State
from drawbar.signs import FatalError
from drawbar_api import wire

_MAX_ERROR = 1000


class Saver:
    """Collective, except for `due` and `close`."""

    def __init__(self, settings: Settings, peers: Peers, state: State, barriers: Barriers) -> None:
        assert settings.at_start is not None
        self._settings, self._at_start = settings, settings.at_start
        self._peers, self._state, self._barriers = peers, state, barriers
        self._agent = link.current()
        self._folder = Path(self._at_start.root, self._at_start.folder)
        self._staging: Staging | None = None
        self._idle = threading.Event()
        self._idle.set()
        self._idle_since = time.monotonic()
        self._pruner: threading.Thread | None = None
        self._last_begun = 0
        self._warned_of: int | None = None
        self._failure: BaseException | None = None  # that training cannot go on after
        self.checkpointer = checkpoint.Checkpointer(group=peers.group, gds=self._at_start.gds)
        self.commit: wire.Commit | None = None
        self.error: BaseException | None = None  # of the latest save

    @property
    def idle(self) -> bool:
        return self._idle.is_set()

    @property
    def rewound_to(self) -> int | None:
        """Only rank 0 knows, and only its metadata is saved."""
        return self._staging.owner.rewound_to if self._staging else None

    def restore(self) -> tuple[Restored, list[str]]:
        notes, home = self._peers.on_leader(self._claim)
        self._require_shared(home)
        try:
            self.checkpointer.check_gds(home)
        except checkpoint.GdsUnproven as error:
            raise FatalError("GdsUnproven", f"placement.gds is Required: {error}") from error
        restorer = Restorer(self._at_start, self._peers, self.checkpointer, self._staging, self._state, notes)
        restored = restorer.restore()
        self.commit, self._idle_since = restored.commit, time.monotonic()
        return restored, notes

    def due(self) -> bool:
        live = self._settings.live
        if live is None or live.every_seconds is None or not self.idle:
            return False
        return time.monotonic() - self._idle_since >= live.every_seconds

    def save(self, step: int, metadata: dict[str, Any], barriers: tuple[str, ...], background: bool) -> None:
        """Call `wait` first."""
        self._last_begun = step
        written = self._peers.on_leader(lambda: self._begin(step))
        options: dict[str, Any] = {
            "step": step,
            "metadata": metadata,
            "per_rank": self._state.per_rank,
            "commit": lambda: self._commit(written, step),
        }
        self._idle.clear()
        if background and self._state.save is None:
            future = self.checkpointer.start_save(self._state.whole, written, **options)
            lacking = self.checkpointer.memory_lacking
            self._agent.update(save_blocked=lacking and f"rank {self._peers.rank} needs {lacking} for a copy")
        else:
            future = Future()
            try:
                future.set_result(
                    self.checkpointer.save(
                        self._state.whole, written, write_files=self._state.save, **options
                    )
                )
            except checkpoint.CheckpointError as error:
                future.set_exception(error)
            except BaseException:
                self._idle.set()
                raise
        future.add_done_callback(lambda done: self._finished(done, step, barriers))

    def wait(self) -> None:
        self._idle.wait()
        self.checkpointer.wait()
        self.check()

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def close(self, patience: float | None, finished: bool) -> None:
        if self._idle.wait(patience):
            self.checkpointer.close()
            self.checkpointer.drop_group()
            if self._pruner is not None:
                self._pruner.join(patience)
        if self._staging is not None:
            # A job that stops is expected back, and nobody else may have its folder meanwhile.
            self._staging.close(release=finished or not self._at_start.job)

    def _leaders(self) -> Staging:
        assert self._staging is not None
        return self._staging

    def _claim(self) -> tuple[list[str], Path]:
        owner, rewind_to = claimant(self._at_start), self._at_start.rewind_to
        if unclaimed := survey.is_unclaimed(self._folder):
            survey.refuse_a_checkpoint(self._folder)
            owner = dataclasses.replace(owner, rewound_to=survey.last_rewind(self._folder))
        self._staging, taken_over = claim(self._folder, owner)
        # At once, as no checkpoint may load until it is set again. A script outside any job has no say.
        if rewind_to is None and self._at_start.job:
            self._staging.rewind(None)
        notes = [taken_over] if taken_over else []
        if (taken_over or unclaimed) and rewind_to is not None and rewind_to == self.rewound_to:
            notes.append(
                f"rewindTo {rewind_to} has been applied to this folder before, so it does nothing now"
            )
        return notes, self._staging.home

    def _require_shared(self, home: Path) -> None:
        lookups.refresh(home)
        sees = self._peers.gather(home.parent == self._folder and home.is_dir())
        blind = [rank for rank, seen in enumerate(sees) if not seen]
        if blind:
            self._peers.on_leader(lambda: self._leaders().require_current())
            raise FatalError(
                "FolderNotShared",
                f"rank {blind[0]} does not see what rank 0 wrote to {home.parent}: "
                "all ranks need the same folder, on a volume that they share",
            )

    def _begin(self, step: int) -> Path:
        if self.error is not None and self._pruner is not None:
            self._pruner.join()  # it may be making the room that the last save lacked
        return self._leaders().begin(step)

    def _commit(self, written: Path, step: int) -> None:
        try:
            self._leaders().commit(written, step)
        except FatalError as error:
            raise checkpoint.CheckpointError(error.message) from error

    def _finished(self, future: Future[checkpoint.Saved], step: int, barriers: tuple[str, ...]) -> None:
        try:
            self.error, message = future.exception(), ""
            if self.error is None:
                self._committed(future.result(), step)
            else:
                message = f"step {step} was not saved: {self.error}"[:_MAX_ERROR]
                self._failure = self._lasting(self.error)
                self._agent.update(save_error=message)
                self._peers.say(message)
            # After a failure too: a lower keepLast is how a user frees a full disk.
            if self._staging is not None and self.commit and not self._failure:
                self._pruner = _after(self._pruner, self._prune)
            self._barriers.answer(barriers, step, message)
        finally:
            self._idle_since = time.monotonic()
            self._idle.set()

    def _committed(self, saved: checkpoint.Saved, step: int) -> None:
        path = os.path.relpath(self._folder / step_name(step), self._at_start.root)
        self.commit = wire.Commit(step, path, time.time(), saved.bytes, saved.seconds, saved.io)
        self._agent.update(commit=self.commit, save_error="")
        self._peers.say(
            f"committed {path} ({saved.bytes / 2**20:.1f} MiB, {saved.seconds:.2f} s, {saved.io})"
        )

    def _prune(self) -> None:
        live = self._settings.live or self._at_start
        assert self.commit is not None
        try:
            self._warn_of_later_step()
            self._leaders().prune(live.keep_last, live.keep_every_steps, up_to=self.commit.step)
        except FatalError as error:
            self._failure = error
        except OSError as error:
            self._peers.say(message := f"{wire.NOT_PRUNED}: {error}")
            if self.error is None:
                self._agent.update(save_error=message)

    def _warn_of_later_step(self) -> None:
        with contextlib.suppress(OSError):
            newest = max(committed_steps(self._folder), default=0)
            if newest > self._last_begun and newest != self._warned_of:
                self._warned_of = newest
                self._peers.say(
                    f"{step_name(newest)} was put into {self._at_start.folder}, ahead of this training: "
                    "move it away, or a restart will resume from it"
                )

    def _lasting(self, error: BaseException) -> BaseException | None:
        if isinstance(error, checkpoint.UnsupportedState):
            return FatalError("UnsupportedState", str(error))
        if isinstance(error, checkpoint.GdsUnproven):
            return FatalError("GdsUnproven", f"placement.gds is Required: {error}")
        if isinstance(error, checkpoint.RankLost) or not isinstance(error, checkpoint.CheckpointError):
            return error
        try:
            if self._staging is not None:
                self._staging.require_current()
        except FatalError as superseded:
            return superseded
        except OSError:
            pass  # the volume is away, and may come back
        return None


def _after(earlier: threading.Thread | None, work: Callable[[], None]) -> threading.Thread:
    """Deleting terabytes takes a while, and the next save need not wait for it."""

    def run() -> None:
        if earlier is not None:
            earlier.join()
        work()

    thread = threading.Thread(target=run, name="drawbar-prune", daemon=True)
    thread.start()
    return thread
