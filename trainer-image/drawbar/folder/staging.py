"""One attempt's right to change the job's folder.

Every change is a rename into the staging folder or out of it. Only a claim creates that folder, and
the next claim removes it, so a stale attempt's renames fail. Ranks write in another folder, because
a framework that saves its own files would happily make the missing parents again.
"""

import contextlib
import dataclasses
import errno
import os
import shutil
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

from drawbar import durable, lookups
from drawbar.folder import layout
from drawbar.folder.owner import Owner
from drawbar.folder.retention import to_prune
from drawbar.signs import FatalError, alive
from drawbar_api import wire

HEARTBEAT_SECONDS = 2.0
_UNFIT_FOLDER = (errno.EXDEV, errno.EEXIST, errno.ENOTDIR, errno.EACCES)


class Staging:
    def __init__(self, folder: Path, epoch: int, owner: Owner) -> None:
        self.folder, self.epoch, self.owner = folder, epoch, owner
        self.home = folder / layout.epoch_name(epoch)
        self._gate = self.home / layout.STAGING
        self._closed = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="drawbar-heartbeat", daemon=True)
        self._sweeper = threading.Thread(target=self.empty_trash, name="drawbar-sweeper", daemon=True)

    def start_heartbeat(self) -> None:
        self._heart.start()
        self._sweeper.start()  # what earlier attempts left may be large, and training need not wait

    def close(self, release: bool) -> None:
        """`release` lets a job of another name have the folder at once."""
        self._closed.set()
        self._heart.join()
        if release:
            self._sweeper.join()
            with contextlib.suppress(OSError):
                (self.home / layout.HEARTBEAT).unlink()

    def now(self) -> float:
        """By the file server's clock."""
        os.utime(self.home / layout.HEARTBEAT)
        return (self.home / layout.HEARTBEAT).stat().st_mtime

    def begin(self, step: int) -> Path:
        """Where the ranks are to write. The path is new each time, and does not exist yet."""
        self.require_current()
        return self.home / layout.WRITING / f"{layout.step_name(step)}-{uuid.uuid4().hex[:8]}"

    def commit(self, written: Path, step: int) -> Path:
        """The files in `written`, and that folder, must have been synced."""
        final = self.folder / layout.step_name(step)
        with self._fenced():
            staged = written.rename(self._gate / written.name)
            try:
                staged.rename(final)
            except OSError:
                staged.rename(written)
                raise
            durable.sync(self.folder)
        return final

    def prune(self, keep_last: int, keep_every_steps: int | None, up_to: int | None = None) -> None:
        """Steps after `up_to` do not count: they may be copies under way, which cannot stand in for any."""
        refusals = []
        with self._fenced():
            steps = [step for step in layout.committed_steps(self.folder) if up_to is None or step <= up_to]
            for name in map(layout.step_name, to_prune(steps, keep_last, keep_every_steps)):
                try:
                    self.discard((self.folder / name).rename(self._gate / name))
                except OSError as error:  # one that is read-only must not keep all later ones
                    self.require_current()
                    refusals.append(error)
            # Or a power cut could bring back a checkpoint whose files are gone.
            durable.sync(self.folder)
        self.empty_trash()
        if refusals:
            raise refusals[0]

    def set_aside(self, step: int, label: str, note: str) -> Path:
        return self.move_aside(self.folder / layout.step_name(step), label, note)

    def move_aside(self, path: Path, label: str, note: str) -> Path:
        with self._fenced():
            staged = path.rename(self._gate / f"{layout.ASIDE_PREFIX}{path.name}-{label}-{self.epoch}")
            try:
                final = self.finish_setting_aside(staged)
            except (OSError, FatalError):
                with contextlib.suppress(OSError):  # then the next claim finishes the move
                    staged.rename(path)
                raise
        with contextlib.suppress(OSError):  # a full disk has no room for it
            final.with_name(f"{final.name}.txt").write_text(note + "\n", errors="replace")
        return final

    def finish_setting_aside(self, staged: Path) -> Path:
        aside = self.folder / layout.SET_ASIDE
        try:
            aside.mkdir(exist_ok=True)
            # Epochs count from 1 again once their folders have been removed.
            name = layout.free_name(staged.name.removeprefix(layout.ASIDE_PREFIX), aside)
            final = staged.rename(aside / name)
        except OSError as error:
            if error.errno not in _UNFIT_FOLDER:
                raise
            raise FatalError(
                "FolderNotWritable",
                f"{aside} must be a writable folder on the same file system as the job's: {error.strerror}",
            ) from error
        durable.sync(aside)
        durable.sync(self.folder)
        return final

    def steps_after_rewind(self, step: int | None) -> list[int]:
        """The checkpoints that `rewind` would leave."""
        steps = layout.committed_steps(self.folder)
        if step is None or step == self.owner.rewound_to:
            return steps
        if step and step not in steps:
            shown = ("..., " if len(steps) > 20 else "") + ", ".join(map(str, steps[-20:]))
            raise FatalError(
                "NoSuchCheckpoint",
                f"rewindTo is {step}, but "
                + (f"there are checkpoints only at steps {shown}" if steps else "there is no checkpoint"),
            )
        return [each for each in steps if each <= step]

    def rewind(self, step: int | None) -> str:
        """Sets the checkpoints after `step` aside, once per new value. Returns a note for users."""
        if step == self.owner.rewound_to:
            return ""
        note = ""
        if step is not None:
            kept = self.steps_after_rewind(step)
            later = [each for each in layout.committed_steps(self.folder) if each not in kept]
            for each in reversed(later):
                self.set_aside(each, "rewound", f"The job was rewound to step {step}.")
            note = f"rewound to step {step}; later checkpoints moved to {layout.SET_ASIDE}/: {len(later)}"
        self.owner = dataclasses.replace(self.owner, rewound_to=step)
        with self._fenced():
            durable.write_whole(self.home / layout.OWNER, wire.encode(self.owner))
        return note

    def discard(self, path: Path) -> None:
        path.rename(self.home / layout.TRASH / uuid.uuid4().hex)

    def empty_trash(self) -> None:
        with contextlib.suppress(OSError):
            for entry in (self.home / layout.TRASH).iterdir():
                shutil.rmtree(entry, ignore_errors=True)
                alive()

    def require_current(self) -> None:
        lookups.refresh(self._gate)
        try:
            self._gate.stat()
        except FileNotFoundError:
            raise FatalError(
                "Superseded", f"a newer attempt has taken over {self.folder}, or the folder was removed"
            ) from None

    @contextlib.contextmanager
    def _fenced(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self.require_current()
            raise

    def _beat(self) -> None:
        while not self._closed.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                self.now()
