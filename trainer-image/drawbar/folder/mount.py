"""Refuses mounts whose renames are not atomic, since commit and fencing rest on them."""

import errno
import re
from pathlib import Path

from drawbar.signs import FatalError

# These rename a folder by copying its objects one at a time, which no probe can tell from the real thing.
_OBJECT_STORES = re.compile(r"s3fs|gcsfuse|mountpoint-s3|goofys|geesefs|rclone|blobfuse")
_UNSUPPORTED = {errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV, errno.EPERM, errno.EINVAL, errno.EMFILE}
MOUNTS = Path("/proc/self/mounts")


def object_store_at(path: Path, mounts: str) -> str | None:
    """The driver's name, if `path` is on an object store according to the table `mounts`."""
    found, depth = None, -1
    for source, escaped, kind, *_ in map(str.split, mounts.splitlines()):
        point = Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped))
        if path.is_relative_to(point) and len(point.parts) >= depth:
            driver = _OBJECT_STORES.search(source if kind == "fuse" else kind)
            found, depth = driver[0] if driver else None, len(point.parts)
    return found


def require_atomic_rename(scratch: Path) -> None:
    """`scratch` is an empty folder of the caller's, and is left with the probe's remains."""
    mounts = MOUNTS.read_text(errors="surrogateescape") if MOUNTS.exists() else ""
    if driver := object_store_at(scratch.resolve(), mounts):
        raise _refusal(f"it is an object store mounted with {driver}")
    for name in "ab":
        (scratch / name).mkdir()
        (scratch / name / name).touch()
    try:
        (scratch / "a").rename(scratch / "c")
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            raise _refusal(f"renaming a folder failed: {error.strerror}") from error
        raise
    try:
        (scratch / "b").rename(scratch / "c")
    except OSError:
        return
    raise _refusal("a rename replaced a folder that was not empty")


def _refusal(cause: str) -> FatalError:
    return FatalError(
        "NoAtomicRename",
        f"the checkpoint volume cannot rename folders atomically ({cause}): use a file system such as "
        "NFS, Lustre or a local disk",
    )
