"""Folders that are slow to make, made once among all the ranks and jobs that share a volume."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from drawbar import activity, link, lookups
from drawbar.durable import sync
from drawbar_api import names

FOLDER = ".drawbar-cache"


def cache_root() -> Path:
    """The first that can be written of: the volume's root, the job's folder and the temporary folder."""
    volume = link.current().orders.checkpointing
    parents = [volume.root if volume else None, os.environ.get(names.CHECKPOINT_DIR_ENV)]
    for root in [Path(parent, FOLDER) for parent in parents if parent]:
        with contextlib.suppress(OSError):
            root.mkdir(parents=True, exist_ok=True)
            if os.access(root, os.W_OK):
                return root
    root = Path(tempfile.gettempdir(), f"drawbar-cache-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    return root


def stamps(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    """What changes when the files do, and costs no reading."""
    return [(str(path), (status := lookups.fresh_status(path)).st_size, status.st_mtime_ns) for path in files]


def made_once(root: Path, kind: str, key: object, doing: str, make: Callable[[Path], object]) -> Path:
    """The folder that `make` fills for this key. It appears whole and durable, or not at all."""
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]
    folder = root / f"{kind}-{digest}"
    if _is_made(folder):
        return folder
    drafts = f"{folder.name}.draft-*"
    # Ranks that wait for the lock are alive for as long as its holder's draft grows.
    watching = activity(doing, watch=lambda: size_of(root.glob(drafts)))
    with watching, _lock(root / f"{folder.name}.lock") as locked:
        if not _is_made(folder):
            for abandoned in root.glob(drafts) if locked else ():
                _discard(abandoned)
            _make_and_publish(folder, make)
    return folder


def _is_made(folder: Path) -> bool:
    lookups.refresh(folder)
    return folder.exists()


def _make_and_publish(folder: Path, make: Callable[[Path], object]) -> None:
    draft = _draft_name(folder)
    draft.mkdir()
    try:
        make(draft)
        for path in [*draft.rglob("*"), draft]:
            sync(path)
        try:
            draft.rename(folder)
        except OSError:
            if not _is_made(folder):
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _draft_name(folder: Path) -> Path:
    return folder.with_suffix(f".draft-{uuid.uuid4().hex}")


def _discard(draft: Path) -> None:
    # Renamed first: where locks do not reach across nodes, its maker must not publish what is left of it.
    with contextlib.suppress(OSError):
        shutil.rmtree(draft.rename(_draft_name(draft)))


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[bool]:
    """Yields False on a file system with no locks. Work is then repeated, and the first to finish wins."""
    with contextlib.ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX)
            locked = True
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EACCES):
                raise
            locked = False
        yield locked


def size_of(folders: Iterable[Path]) -> int:
    try:
        return sum(path.stat().st_size for folder in folders for path in folder.rglob("*"))
    except OSError:
        return 0
