"""Folders that are slow to make, made once among all the ranks and jobs that share a volume."""

import contextlib
import errno
import fcntl
import hashlib
import json
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from drawbar import activity, link, lookups
from drawbar.durable import sync
from drawbar.signs import getting_on, timed
from drawbar_api import names

log = logging.getLogger(__name__)

FOLDER = ".drawbar-cache"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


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
    statuses = ((path, lookups.fresh_status(path)) for path in getting_on(files))
    return [(str(path), status.st_size, status.st_mtime_ns) for path, status in statuses]


def name_for(kind: str, key: object) -> str:
    return f"{kind}-{hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]}"


def made_once(
    root: Path,
    kind: str,
    key: object,
    doing: str,
    make: Callable[[Path], object],
    is_whole: Callable[[Path], bool] = lambda _: True,
) -> Path:
    """The folder that `make` fills for this key. It appears whole and durable, or not at all.

    One that is no longer whole, as after a copy of the volume that was cut short, is made again.
    """
    folder = root / name_for(kind, key)
    if is_made(folder) and is_whole(folder):
        return folder
    drafts = f"{folder.name}.draft-*"
    # Ranks that wait for the lock are alive for as long as its holder's draft grows.
    watching = activity(doing, watch=lambda: size_of(root.glob(drafts)))
    with watching, _lock(root / f"{folder.name}.lock") as scope:
        if is_made(folder) and not is_whole(folder):
            log.warning("%s is damaged, and is made again", folder)
            # Not `discard`, which would leave it in use if it cannot be renamed.
            shutil.rmtree(folder.rename(_draft_name(folder)), ignore_errors=True)
        if not is_made(folder):
            # The lock may not reach other nodes, so their drafts are safe to remove only once they have lost.
            discard(root.glob(f"{drafts}-{scope}") if scope else ())
            _make_and_publish(folder, _draft_name(folder, scope), make)
            discard(root.glob(drafts))
    return folder


def kept_beside(folder: Path) -> Path:
    """For work that outlasts a restart. The same for a folder of the cache and for all its drafts."""
    return folder.with_suffix(".kept")


def is_made(folder: Path) -> bool:
    lookups.refresh(folder)
    return folder.exists()


def _make_and_publish(folder: Path, draft: Path, make: Callable[[Path], object]) -> None:
    draft.mkdir()
    try:
        make(draft)
        for path in [*draft.rglob("*"), draft]:
            sync(path)
        draft.rename(folder)
    except Exception:
        # A maker that finished first has taken the name, and may have removed this draft.
        if not is_made(folder):
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _draft_name(folder: Path, scope: str = "") -> Path:
    return folder.with_suffix(f".draft-{uuid.uuid4().hex}-{scope}")


def discard(folders: Iterable[Path]) -> None:
    for folder in list(folders):
        # Renamed first, so that what is left of it can never be published or used.
        with contextlib.suppress(OSError):
            shutil.rmtree(folder.rename(_draft_name(folder)))


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[str]:
    """Yields a name for those whom the lock surely keeps out: this kernel's users of this mount.

    It is empty on a file system with no locks. Others may repeat the work, and the first to finish wins.
    """
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("a"))
            with timed(False):  # the holder is timed where it runs, and not all its work shows here
                fcntl.flock(file, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # closing would leave it to a forked child
            scope = f"{_BOOT_ID.read_text().strip()}_{path.stat().st_dev}"
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EACCES, errno.ENOENT):
                raise
            scope = ""
        yield scope


def size_of(folders: Iterable[Path]) -> int:
    try:
        return sum(path.stat().st_size for folder in folders for path in folder.rglob("*"))
    except OSError:
        return 0


def has_the_sizes_in(record: Path) -> bool:
    """Whether the files beside it are as it lists them, in JSON."""
    try:
        sizes = json.loads(record.read_bytes())
        # This node may have watched a file grow on another.
        return all(lookups.fresh_status(record.parent / name).st_size == size for name, size in sizes.items())
    except (FileNotFoundError, ValueError):
        return False
