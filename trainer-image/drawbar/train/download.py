"""Downloads files of one commit on the hub. Those that arrive whole outlast a restart."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub

from drawbar import lookups
from drawbar.durable import sync

_AT_ONCE = 8


def download(
    name: str, revision: str | None, choose: Callable[[list[str]], list[str]], folder: Path, kept: Path
) -> None:
    """Fills `folder`. Each file is also linked into `kept`, where a later try on any node finds it."""
    hub, scratch = huggingface_hub.HfApi(), folder / ".cache"
    commit = str(hub.model_info(name, revision=revision).sha)
    files = choose(hub.list_repo_files(name, revision=commit))
    lookups.refresh(kept / commit)
    for outdated in set(kept.glob("*")) - {kept / commit}:
        shutil.rmtree(outdated, ignore_errors=True)

    def get(file: str) -> None:
        if not _link(kept / commit / file, folder / file):
            hub.hf_hub_download(name, file, revision=commit, local_dir=folder, cache_dir=scratch / "hub")
            sync(folder / file)
            _link(folder / file, kept / commit / file)

    try:
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            list(threads.map(get, files))
    except Exception as error:
        # Other jobs' checkpoints need the room. The hub's native client gives only the text of an error.
        if any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT)):
            shutil.rmtree(kept, ignore_errors=True)
        raise
    shutil.rmtree(scratch, ignore_errors=True)


def _link(existing: Path, new: Path) -> bool:
    """False if it is not there, or the file system has no hard links."""
    with contextlib.suppress(OSError):
        new.parent.mkdir(parents=True, exist_ok=True)
        new.hardlink_to(existing)
        return True
    return False
