"""Downloads files of one commit on the hub. Those that arrive whole outlast a restart."""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

import huggingface_hub
from huggingface_hub.hf_api import RepoFile

from drawbar import lookups
from drawbar.durable import FULL, sync
from drawbar.signs import getting_on
from drawbar.train.hub_errors import patiently

_AT_ONCE = 8
_SECONDS_TO_ANSWER: float = 30
_BLOCK = 1 << 20


def download(
    name: str, revision: str | None, choose: Callable[[list[str]], list[str]], folder: Path, kept: Path
) -> str:
    """Fills `folder`, and returns the commit.

    Each file is also linked into `kept`, where a later try on any node finds it.
    """
    hub, scratch = huggingface_hub.HfApi(), folder / ".cache"
    commit, listed = patiently(lambda: _listing(hub, name, revision))
    chosen = choose(list(listed))
    lookups.refresh(kept / commit)
    for outdated in set(kept.glob("*")) - {kept / commit}:
        shutil.rmtree(outdated, ignore_errors=True)

    scratch.mkdir()
    (sentinel := scratch / "still-wanted").touch()
    done: set[str] = set()

    def get(file: str) -> None:
        # A maker that finishes first removes this folder, and the hub's client would make it again.
        sentinel.stat()
        here, there = folder / file, kept / commit / file
        if not (_is_whole(there, listed[file].size) and _link(there, here)):
            hub.hf_hub_download(name, file, revision=commit, local_dir=folder, cache_dir=scratch / "hub")
            if fault := _fault(here, listed[file]):
                raise OSError(f"{file} of {name} came damaged from {hub.endpoint}: {fault}")
            sync(here)
            _link(here, there)
        done.add(file)

    def get_the_rest() -> None:
        errors = _until_one_fails(get, [file for file in chosen if file not in done])
        if full := _full_volume(errors):
            shutil.rmtree(kept, ignore_errors=True)  # other jobs' checkpoints need the room
            needed = sum(listed[file].size for file in chosen) / 2**30
            raise OSError(full, f"{os.strerror(full)}: {name} needs {needed:.1f} GiB in {folder.parent}")
        if errors:
            raise errors[0]

    patiently(get_the_rest)
    shutil.rmtree(scratch, ignore_errors=True)
    return commit


def _listing(hub: huggingface_hub.HfApi, name: str, revision: str | None) -> tuple[str, dict[str, RepoFile]]:
    timeout = max(_SECONDS_TO_ANSWER, huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
    try:
        commit = str(hub.model_info(name, revision=revision, timeout=timeout).sha)
        tree = hub.list_repo_tree(name, recursive=True, revision=commit)
        return commit, {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
    except json.JSONDecodeError as error:
        raise OSError(f"{hub.endpoint} sent {error.doc[:100]!r}, not JSON. Is a proxy in the way?") from None


def _fault(path: Path, listed: RepoFile) -> str | None:
    """The client checks a size at most, against the same reply that may have been cut."""
    size, found = listed.lfs.size if listed.lfs else listed.size, path.stat().st_size
    # A mirror that says nothing of LFS may list the size of a large file's pointer.
    if found < size or (listed.lfs and found > size > 0):
        return f"it has {found:,} bytes, and is listed with {size:,}"
    if listed.lfs and re.fullmatch("[0-9a-f]{64}", listed.lfs.sha256):  # a gated model's may be masked
        digest = hashlib.sha256()
        with path.open("rb") as file:
            for block in getting_on(iter(functools.partial(file.read, _BLOCK), b"")):
                digest.update(block)
        if digest.hexdigest() != listed.lfs.sha256:
            return "its SHA-256 is not the one listed"
    return None


def _until_one_fails(get: Callable[[str], None], files: list[str]) -> list[BaseException]:
    """Those under way by then are finished."""
    threads = ThreadPoolExecutor(_AT_ONCE)
    try:
        runs = [threads.submit(get, file) for file in files]
        wait(runs, return_when=FIRST_EXCEPTION)
    finally:
        threads.shutdown(cancel_futures=True)
    return [error for run in runs if not run.cancelled() and (error := run.exception())]


def _full_volume(errors: list[BaseException]) -> int | None:
    """The error's number. The hub's native client gives only its text."""
    return next((number for number in FULL if any(os.strerror(number) in str(each) for each in errors)), None)


def _is_whole(path: Path, size: int) -> bool:
    with contextlib.suppress(OSError):
        return path.stat().st_size == size
    return False


def _link(existing: Path, new: Path) -> bool:
    """False if it has gone, or the file system has no hard links."""
    with contextlib.suppress(OSError):
        new.parent.mkdir(parents=True, exist_ok=True)
        new.hardlink_to(existing)
        return True
    return False
