"""Downloads files of one commit on the hub. Those that arrive whole outlast a restart."""

import contextlib
import os
import shutil
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

import huggingface_hub
from huggingface_hub.hf_api import RepoFile

from drawbar import lookups
from drawbar.durable import FULL, sync

_AT_ONCE = 8


def download(
    name: str, revision: str | None, choose: Callable[[list[str]], list[str]], folder: Path, kept: Path
) -> str:
    """Fills `folder`, and returns the commit.

    Each file is also linked into `kept`, where a later try on any node finds it.
    """
    hub, scratch = huggingface_hub.HfApi(), folder / ".cache"
    commit = str(hub.model_info(name, revision=revision).sha)
    tree = hub.list_repo_tree(name, recursive=True, revision=commit)
    sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
    lookups.refresh(kept / commit)
    for outdated in set(kept.glob("*")) - {kept / commit}:
        shutil.rmtree(outdated, ignore_errors=True)

    scratch.mkdir()
    (sentinel := scratch / "still-wanted").touch()

    def get(file: str) -> None:
        # A maker that finishes first removes this folder, and the hub's client would make it again.
        sentinel.stat()
        if not (_is_whole(kept / commit / file, sizes[file]) and _link(kept / commit / file, folder / file)):
            hub.hf_hub_download(name, file, revision=commit, local_dir=folder, cache_dir=scratch / "hub")
            sync(folder / file)
            _link(folder / file, kept / commit / file)

    if errors := _until_one_fails(get, choose(list(sizes))):
        if any(map(_says_the_volume_is_full, errors)):
            shutil.rmtree(kept, ignore_errors=True)  # other jobs' checkpoints need the room
        raise errors[0]
    shutil.rmtree(scratch, ignore_errors=True)
    return commit


def _until_one_fails(get: Callable[[str], None], files: list[str]) -> list[BaseException]:
    """Those under way by then are finished."""
    threads = ThreadPoolExecutor(_AT_ONCE)
    try:
        runs = [threads.submit(get, file) for file in files]
        wait(runs, return_when=FIRST_EXCEPTION)
    finally:
        threads.shutdown(cancel_futures=True)
    return [error for run in runs if not run.cancelled() and (error := run.exception())]


def _says_the_volume_is_full(error: BaseException) -> bool:
    """The hub's native client gives only the text of an error."""
    return any(os.strerror(number) in str(error) for number in FULL)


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
