"""Takes a job's folder for one attempt, and fences off every earlier one."""

import contextlib
import errno
import logging
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from drawbar import durable, lookups
from drawbar.folder import layout
from drawbar.folder.mount import require_atomic_rename
from drawbar.folder.owner import Owner, succeed
from drawbar.folder.staging import Staging
from drawbar.signs import FatalError, activity, alive
from drawbar_api import wire

logger = logging.getLogger(__name__)

LEASE_SECONDS = 60.0
_DRAFT_PREFIX = ".claim-"
_CLOSED_GATE = f"{layout.STAGING}-closed"
_RESERVE_BYTES = 64 * 1024
_TAKEN = (errno.ENOTEMPTY, errno.EEXIST)


def claim(folder: Path, claimant: Owner) -> tuple[Staging, str]:
    """Returns the attempt's staging folder, and a note for users if the folder was another job's."""
    lookups.refresh(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        while not (won := _try_next_epoch(folder, claimant)):
            time.sleep(0.01)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise _not_writable(folder, error) from error
    except OSError as error:
        if error.errno == errno.EROFS:
            raise _not_writable(folder, error) from error
        raise
    staging, note = won
    for epoch in layout.epochs(folder):
        if epoch < staging.epoch:
            _fence(folder / layout.epoch_name(epoch), staging)
    durable.sync(folder)
    for draft in folder.glob(_DRAFT_PREFIX + "*"):
        with contextlib.suppress(FileNotFoundError):
            if staging.now() - draft.stat().st_mtime > 10 * LEASE_SECONDS:
                staging.discard(draft)
    staging.start_heartbeat()
    return staging, note


def _not_writable(folder: Path, error: OSError) -> FatalError:
    return FatalError("FolderNotWritable", f"user {os.getuid()} cannot write to {folder}: {error.strerror}")


def _try_next_epoch(folder: Path, claimant: Owner) -> tuple[Staging, str] | None:
    """None if another claimant got in between."""
    last = max(layout.epochs(folder), default=0)
    previous = folder / layout.epoch_name(last)
    owner, record, note = None, claimant, ""
    if last:
        try:
            owner = wire.decode(Owner, (previous / layout.OWNER).read_bytes())
        except (FileNotFoundError, wire.WireError) as error:
            if max(layout.epochs(folder), default=0) != last:
                return None
            raise FatalError(
                "FolderDamaged",
                f"the owner record in {previous} cannot be read ({error}): if no job uses {folder}, "
                f"remove {previous.name}; the checkpoints are not in it",
            ) from error
        record, note = succeed(owner, claimant)
    stranger = owner if owner and owner.job != claimant.job else None
    staging = Staging(folder, last + 1, record)
    with _draft(folder, record, previous if owner and not stranger else None) as draft:
        if stranger:
            _outlast(stranger, previous / layout.HEARTBEAT, draft / layout.HEARTBEAT)
        try:
            # A rename onto a folder that is not empty fails, so each epoch has one winner.
            draft.rename(staging.home)
        except OSError as error:
            if error.errno in _TAKEN:
                return None
            raise
    return (staging, note) if _open_gate(staging) else None


def _open_gate(staging: Staging) -> bool:
    """Gives the epoch its staging folder. False if there is a later epoch."""

    def is_last() -> bool:
        return layout.epochs(staging.folder)[-1] == staging.epoch

    # A claimant that slept may have won an epoch that had come and gone, whose first winner still runs.
    if not is_last():
        return False
    try:
        (staging.home / _CLOSED_GATE).rename(staging.home / layout.STAGING)
    except FileNotFoundError:
        return False
    # A successor that came meanwhile found no gate to remove.
    return is_last()


@contextlib.contextmanager
def _draft(folder: Path, record: Owner, predecessor: Path | None) -> Iterator[Path]:
    draft = folder / f"{_DRAFT_PREFIX}{uuid.uuid4().hex}"
    try:
        try:
            _fill(draft, record)
        except OSError as error:
            if error.errno not in durable.FULL or predecessor is None:
                raise
            # A full disk must not keep a job from resuming: its last attempt left room in reserve.
            shutil.rmtree(draft, ignore_errors=True)
            shutil.rmtree(predecessor / layout.TRASH, ignore_errors=True)
            with contextlib.suppress(FileNotFoundError):
                (predecessor / layout.RESERVE).unlink(missing_ok=True)
                (predecessor / layout.WRITING).rename(predecessor / layout.TRASH)
            shutil.rmtree(predecessor / layout.TRASH, ignore_errors=True)
            _fill(draft, record)
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _fill(draft: Path, record: Owner) -> None:
    for name in (_CLOSED_GATE, layout.WRITING, layout.TRASH):
        (draft / name).mkdir(parents=True)
    require_atomic_rename(draft / layout.TRASH)
    durable.write_whole(draft / layout.OWNER, wire.encode(record))
    (draft / layout.HEARTBEAT).touch()
    with contextlib.suppress(OSError):
        (draft / layout.RESERVE).write_bytes(os.urandom(_RESERVE_BYTES))


def _outlast(owner: Owner, heartbeat: Path, own: Path) -> None:
    """Returns once `owner` has left or been silent for a lease, by the file server's clock."""
    waiting = f"waiting to see whether {owner.title} still uses the checkpoint folder"
    with activity(waiting):
        deadline = time.monotonic() + LEASE_SECONDS
        with contextlib.suppress(FileNotFoundError):
            first = _modified(heartbeat)
            if _modified(own) - first <= LEASE_SECONDS:
                logger.warning("%s, for up to %d seconds", waiting, LEASE_SECONDS)
            while (latest := _modified(heartbeat)) == first:
                own.touch()
                if _modified(own) - latest > LEASE_SECONDS or time.monotonic() > deadline:
                    return
                alive()
                time.sleep(0.1)
            raise FatalError(
                "FolderInUse",
                f"{owner.title} is writing to {heartbeat.parents[1]}: give this job a folder of its own",
            )


def _modified(path: Path) -> float:
    return lookups.fresh_status(path).st_mtime


def _fence(older: Path, staging: Staging) -> None:
    # Renaming it away is not enough: an NFS client that has looked a folder up keeps using it under
    # its old name. Nobody can rename into or out of a folder that has been removed.
    gate = older / layout.STAGING
    lookups.refresh(gate)
    while gate.exists():
        with contextlib.suppress(FileNotFoundError):
            for entry in gate.iterdir():
                if entry.name.startswith(layout.ASIDE_PREFIX):
                    staging.finish_setting_aside(entry)
                else:
                    staging.discard(entry)
            try:
                gate.rmdir()
            except OSError as error:
                if error.errno not in _TAKEN:
                    raise
        staging.require_current()
    with contextlib.suppress(FileNotFoundError):
        staging.discard(older)
