"""The long-lived object behind every save and load."""

import functools
import logging
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from drawbar.checkpoint import cuda, signals
from drawbar.checkpoint.background import SaveThread, wait_for_all_copies
from drawbar.checkpoint.coordinator import Coordinator
from drawbar.checkpoint.destinations import Destination, NewFolder
from drawbar.checkpoint.errors import CheckpointError
from drawbar.checkpoint.garbage import not_collected
from drawbar.checkpoint.loading import Loaded, LoadOptions, load_state
from drawbar.checkpoint.peers import Peers, default_group
from drawbar.checkpoint.routes import Router
from drawbar.checkpoint.saving import CachedPlan, Save, Saved, SaveOptions
from drawbar.checkpoint.writer import ChangedDuringCopy

logger = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]


class Checkpointer:
    """Saves and loads again and again with the same buffers, plan and process group.

    Every rank makes the same calls in the same order, from the thread that trains. `group` is a gloo group
    that nothing else uses during a save; by default one is made, of all ranks, at the first call. With
    `alone`, this process acts as if there were no others. `gds` is Required, Preferred or Ignored.
    """

    def __init__(
        self, *, group: dist.ProcessGroup | None = None, gds: str = "Preferred", alone: bool = False
    ) -> None:
        self._router = Router(gds)
        self._met = Peers(None if alone else group) if alone or group is not None else None
        self._plan: CachedPlan | None = None
        self._thread: SaveThread | None = None
        self._in_use = threading.Lock()
        self._user: threading.Thread | None = None
        self._may_overlap = True
        self._hook: Any = None

    @property
    def bytes_moved(self) -> int:
        """What this rank has written and read so far. Any thread may watch it rise."""
        return self._router.meter.total

    @property
    def memory_lacking(self) -> str:
        """Why this rank's latest `start_save` blocked, such as "0.40 GiB more host memory". Else empty."""
        return self._router.snapshots.lacking

    @property
    def _peers(self) -> Peers:
        self._met = self._met or Peers.of_all_ranks()
        return self._met

    @property
    def _world_size(self) -> int:
        """Known before the ranks have met."""
        return (self._met or Peers(default_group())).size

    @property
    def _is_saving_elsewhere(self) -> bool:
        return self._thread is not None and self._thread.runs_elsewhere

    def save(
        self,
        state: Mapping[str, Any],
        folder: StrPath,
        *,
        step: int | None = None,
        metadata: Mapping[str, Any] | None = None,
        per_rank: Collection[str] = (),
        commit: Callable[[], Any] | None = None,
        write_files: Callable[[Path], object] | None = None,
    ) -> Saved:
        """Writes a checkpoint into `folder`, which is created, but never its parents.

        `commit` runs on rank 0 once everything is durable. `write_files` runs on every rank, with a folder
        for a framework's own files.
        """
        options = SaveOptions(step, metadata, per_rank, write_files)
        return self._save(state, NewFolder(Path(folder), commit), options)

    def start_save(
        self,
        state: Mapping[str, Any],
        folder: StrPath,
        *,
        step: int | None = None,
        metadata: Mapping[str, Any] | None = None,
        per_rank: Collection[str] = (),
        commit: Callable[[], Any] | None = None,
        overlap: bool = True,
    ) -> Future[Saved]:
        """Like `save`, but writes a snapshot in the background, if one fits. Errors come through the future.

        With `overlap`, the parameters and state of the optimizers in `state` are copied after this returns,
        and any optimizer's next step waits for that. Call `wait_for_copy` before changing them otherwise.
        """
        options = SaveOptions(step, metadata, per_rank)
        return self._start_save(state, NewFolder(Path(folder), commit), options, overlap)

    def load(
        self,
        state: Mapping[str, Any],
        folder: StrPath,
        *,
        partial: bool = False,
        read_files: Callable[[Path], object] | None = None,
    ) -> Loaded:
        """Loads in place. With `partial`, the checkpoint may have top-level keys that `state` lacks."""
        return self._load(state, folder, LoadOptions(partial, read_files))

    def check_gds(self, directory: StrPath) -> None:
        """Raises `GdsUnproven` now, rather than at the first save, if GDS is required and does not work."""
        if self._router.gds_mode == "Required":
            with self._turn() as free:
                free._peers.call = "a check of GDS"
                free._peers.agree(lambda: free._router.for_writing(cuda.current_gpu(), Path(directory)))

    def wait_for_copy(self) -> None:
        """Returns when the state may change without affecting the save in the background."""
        if self._thread:
            self._thread.wait_for_copy()

    def wait(self) -> None:
        """Returns when the latest save in the background has ended, however it did."""
        if self._thread:
            self._thread.wait()

    def _wait_until_idle(self) -> None:
        self.wait()
        while self._is_saving_elsewhere:  # a future's callback has started the next save
            self.wait()

    def close(self) -> None:
        """Waits for all saves, and frees the buffers."""
        self._wait_until_idle()
        self._router.release()
        if self._hook:
            self._hook.remove()
            self._hook = None

    def drop_group(self) -> None:
        """Waits, and lets go of the process group, whose threads end only when nothing holds it.

        A later save or load makes a new group, of all ranks.
        """
        self._wait_until_idle()
        if self._met and self._met.group is not None:
            self._met.group = None  # the traceback of a failed save may still hold these peers
            self._met = self._plan = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _turn(self) -> Iterator["Checkpointer"]:
        """Gives this checkpointer, or a spare one to a call that is made during another."""
        self.wait()
        alone = self._world_size == 1
        with ExitStack() as turn:
            if not alone:
                self._wait_until_idle()  # ranks can have no spare beside a save
                turn.enter_context(signals.held())
            if self._take(turn):
                yield self
            elif alone or self._user is threading.current_thread():
                with Checkpointer(group=self._peers.group, gds=self._router.gds_mode, alone=alone) as spare:
                    yield spare
            else:
                raise CheckpointError(
                    "another thread is saving or loading with the same ranks, and their messages would mix: "
                    "give each thread a Checkpointer with a group of its own, or pass alone=True"
                )

    def _take(self, turn: ExitStack) -> bool:
        if not self._in_use.acquire(blocking=False):
            return False
        if self._is_saving_elsewhere:  # begun since the wait, as by a future's callback
            self._in_use.release()
            return False
        turn.callback(self._in_use.release)
        self._user = threading.current_thread()
        turn.callback(setattr, self, "_user", None)
        return True

    def _new_save(self, destination: Destination, options: SaveOptions) -> Save:
        self._plan = self._plan or CachedPlan(Coordinator(self._peers.size))
        return Save(self._peers, self._router, self._plan, destination, options)

    def _save(self, state: Mapping[str, Any], destination: Destination, options: SaveOptions) -> Saved:
        with self._turn() as free, not_collected(unless=options.write_files is not None):
            save = free._new_save(destination, options)
            save.begin(state, background=False, overlap=False)
            return save.finish()

    def _start_save(
        self, state: Mapping[str, Any], destination: Destination, options: SaveOptions, overlap: bool
    ) -> Future[Saved]:
        future: Future[Saved] = Future()
        future.set_running_or_notify_cancel()
        with ExitStack() as turn:  # it ends outside the try: a signal handler's error is not this save's
            try:
                if (free := turn.enter_context(self._turn())) is self:
                    self._begin(self._new_save(destination, options), state, overlap, future)
                else:  # a spare lasts no longer than this call
                    future.set_result(free._save(state, destination, options))
            except CheckpointError as error:
                _fail(future, error)
        return future

    def _begin(self, save: Save, state: Mapping[str, Any], overlap: bool, future: Future[Saved]) -> None:
        save.begin(state, background=True, overlap=overlap and self._may_overlap)
        if overlap and not self._hook:
            self._hook = register_optimizer_step_pre_hook(_waiting_hook(weakref.ref(self)))
        self._thread = SaveThread(functools.partial(self._finish, save, future), save.copied)
        self._thread.start()

    def _finish(self, save: Save, future: Future[Saved]) -> None:
        try:
            saved = save.finish()
        except BaseException as error:
            if isinstance(error, ChangedDuringCopy):
                self._may_overlap = False
            _fail(future, error)
        else:
            future.set_result(saved)

    def _load(self, state: Mapping[str, Any], folder: StrPath, options: LoadOptions) -> Loaded:
        # Another checkpointer may be copying the same tensors, and torch would not record this change.
        wait_for_all_copies()
        with self._turn() as free, not_collected(unless=options.read_files is not None):
            return load_state(free._peers, free._router, state, Path(folder), options)


def _fail(future: Future[Saved], error: BaseException) -> None:
    # Nobody may ever ask the future.
    logger.warning("A save in the background failed: %s", error)
    # Whoever keeps the error must not thereby keep a snapshot.
    link: BaseException | None = error
    while link:
        traceback.clear_frames(link.__traceback__)
        link = link.__cause__ or link.__context__
    future.set_exception(error)


def _waiting_hook(reference: "weakref.ref[Checkpointer]") -> Callable[..., None]:
    def hook(*_: object) -> None:
        if checkpointer := reference():
            checkpointer.wait_for_copy()

    return hook
