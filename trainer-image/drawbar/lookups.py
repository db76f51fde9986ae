"""Makes this node see what other nodes have just done to a shared volume."""

import os
from contextlib import suppress
from pathlib import Path


def refresh(*paths: Path) -> None:
    """After this, each path leads where the file server says it does, and so do the names in it.

    An NFS client remembers for up to a minute where a name led, or that it led nowhere. Opening a folder
    makes it ask the server whether that folder has changed, and forget the names in it if so.
    """
    opened: set[Path] = set()
    for path in paths:
        # Links can be followed only once the folders that hold them are fresh.
        for spell in (Path.absolute, os.path.realpath):
            with suppress(OSError):  # the working directory is gone
                whole = Path(spell(path))
                for folder in (*reversed(whole.parents), whole):
                    if folder not in opened:
                        opened.add(folder)
                        _open(folder, os.O_DIRECTORY)


def fresh_status(path: Path) -> os.stat_result:
    """A bare stat may be answered from an NFS client's cache."""
    _open(path, os.O_NONBLOCK)
    return path.stat()


def _open(path: Path, flags: int) -> None:
    # If it is missing or closed to us, whoever uses it next has the better message.
    with suppress(OSError):
        os.close(os.open(path, os.O_RDONLY | flags))
