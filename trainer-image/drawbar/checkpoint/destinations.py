"""Where a save's files go, and what makes them count. Only rank 0 calls these."""

import logging
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from drawbar import durable, lookups
from drawbar.checkpoint import manifest
from drawbar.checkpoint.errors import CheckpointError, StorageError

logger = logging.getLogger(__name__)

_SHARD = re.compile(r"rank-\d{5,}(-[0-9a-f]{8})?\.safetensors")


def shard_name(rank: int, suffix: str) -> str:
    return f"rank-{rank:05d}{suffix}.safetensors"


class Destination(Protocol):
    path: Path

    def prepare(self) -> tuple[Path, str]:
        """Creates an empty folder to write in. Returns it, and a suffix for the shards' names."""

    def commit(self) -> Any: ...

    def discard(self) -> None:
        """Removes what a failed save left."""


class NewFolder:
    """A folder whose parent must exist: a job fences off stale workers by renaming that parent."""

    def __init__(self, folder: Path, commit: Callable[[], Any] | None) -> None:
        self.path = folder.absolute()
        self._commit = commit
        self._unfinished = False

    def prepare(self) -> tuple[Path, str]:
        lookups.refresh(self.path.parent)
        self.path.mkdir()
        self._unfinished = True
        return self.path, ""

    def commit(self) -> Any:
        outcome = self._commit() if self._commit else None
        if not self._commit:
            durable.sync(self.path.parent)
        self._unfinished = False
        return outcome

    def discard(self) -> None:
        if self._unfinished:
            shutil.rmtree(self.path, ignore_errors=True)


class AnyPath:
    """Takes the place of whatever checkpoint is at `path`, in one rename.

    A new checkpoint is written beside `path` and renamed to it. No portable call swaps two folders, so in
    an existing one the new shards move in under new names, and replacing the manifest is the commit.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._staging: Path | None = None
        self._moved_in: list[Path] = []

    def prepare(self) -> tuple[Path, str]:
        lookups.refresh(self.path)
        self.path = self.path.resolve()
        if self.path.exists():
            self._refuse_anything_else()
            self._remove_orphans()
            parent, suffix = self.path, f"-{secrets.token_hex(4)}"
        else:
            parent, suffix = self.path.parent, ""
            make_durably(parent)
        self._staging = make_sole_staging(parent, hidden_prefix(self.path))
        return self._staging, suffix

    def _refuse_anything_else(self) -> None:
        if not self.path.is_dir():
            raise StorageError(f"{self.path} is a file, and a checkpoint is a folder")
        existing = self.path / manifest.NAME
        if existing.exists() and not self._shards():
            with existing.open("rb") as file:
                if not manifest.OPENING.match(file.read(64)):
                    raise StorageError(f"{existing} is not Drawbar's, and would be overwritten")

    def _remove_orphans(self) -> None:
        """A commit that was cut off leaves two saves' shards, and there may be no room for a third's."""
        shards = self._shards()
        if len(set(shards.values())) < 2:
            return
        # After the listing, so that whoever moved those shards in has committed by now, or never will.
        _remove_others(self.path, hidden_prefix(self.path))
        try:
            in_use = set(manifest.read_manifest(self.path).shards)
        except CheckpointError:
            return  # the commit removes them all
        durable.sync(self.path)  # or a power cut could bring back the manifest that named them
        for shard in shards:
            if shard.name not in in_use:
                shard.unlink(missing_ok=True)

    def _shards(self) -> dict[Path, str | None]:
        """Each with its save's suffix."""
        return {entry: match[1] for entry in self.path.iterdir() if (match := _SHARD.fullmatch(entry.name))}

    def commit(self) -> None:
        assert self._staging
        if self._staging.parent != self.path:
            self._staging.rename(self.path)
            durable.sync(self.path.parent)
            return
        outdated = self._shards()
        for shard in list(self._staging.glob("*.safetensors")):
            self._moved_in.append(shard.rename(self.path / shard.name))
        durable.sync(self.path)
        # A rename that reports an error may still have happened, so from here on the new shards stay.
        self._moved_in = []
        (self._staging / manifest.NAME).replace(self.path / manifest.NAME)
        durable.sync(self.path)
        for shard in outdated:
            shard.unlink(missing_ok=True)
        with suppress(FileNotFoundError):  # another save has begun since the commit
            self._staging.rmdir()

    def discard(self) -> None:
        for shard in self._moved_in:
            shard.unlink(missing_ok=True)
        if self._staging:
            shutil.rmtree(self._staging, ignore_errors=True)


def checkpoint_within(folder: Path) -> Path | None:
    """By its shards, so that one with a damaged manifest counts too."""
    return next((path.parent for path in folder.rglob("rank-*") if _SHARD.fullmatch(path.name)), None)


def hidden_prefix(path: Path) -> str:
    """For the folders in which `path` is prepared. The hash keeps long names apart."""
    return f".{path.name[:40]}.{zlib.crc32(os.fsencode(path.name)):08x}.unfinished-"


def hidden_name(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(4)}"


def make_sole_staging(parent: Path, prefix: str) -> Path:
    """Removes the folders of other writers, dead or alive, so that two can never commit at once."""
    staging = parent / hidden_name(prefix)
    _remove_others(parent, prefix)  # a full disk has no room for the folder until then
    staging.mkdir()
    _remove_others(parent, prefix, staging)  # of two that begin together, at least one sees the other
    return staging


def _remove_others(parent: Path, prefix: str, own: Path | None = None) -> None:
    for entry in list(parent.iterdir()):
        if entry.name.startswith(prefix) and entry != own:
            doomed = entry
            with suppress(OSError):  # or its writer could commit what is left of it
                doomed = entry.rename(entry.with_name(hidden_name(prefix)))
            shutil.rmtree(doomed, ignore_errors=True)


def make_durably(folder: Path, below: Path | None = None) -> None:
    """`below` is not made again if it is gone."""
    if folder != below and not folder.exists():
        make_durably(folder.parent, below)
        folder.mkdir(exist_ok=True)
        durable.sync(folder.parent)
        # Not expanded: a script that looks for its checkpoint with os.path.exists would never resume.
        if folder.name == "~":
            logger.warning("Made the folder %s. For the home folder, use os.path.expanduser", folder)
