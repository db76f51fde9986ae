"""Makes this node see what other nodes have just done to a shared volume."""

import os
from contextlib import suppress
from pathlib import Path

_MOST_LINKS = 41  # one more than Linux follows


def refresh(*paths: Path) -> None:
    """After this, each path leads where the file server says it does, and so do the names in it.

    An NFS client remembers for up to a minute where a name led, or that it led nowhere. Opening a folder
    makes it ask the server whether that folder has changed, and forget the names in it if so.
    """
    opened: set[Path] = set()
    for path in paths:
        with suppress(OSError):  # the working directory is gone
            _open_each_folder(path.absolute(), opened, _MOST_LINKS)


def _open_each_folder(path: Path, opened: set[Path], links_left: int) -> None:
    for folder in (*reversed(path.parents), path):
        if folder not in opened and links_left:
            opened.add(folder)
            _open(folder, os.O_DIRECTORY)
            # One link at a time: the next can be read only once the folder that holds it is fresh.
            with suppress(OSError, ValueError):
                _open_each_folder(folder.parent / folder.readlink(), opened, links_left - 1)


def fresh_status(path: Path) -> os.stat_result:
    """A bare stat may be answered from an NFS client's cache."""
    _open(path, os.O_NONBLOCK)
    return path.stat()


def _open(path: Path, flags: int) -> None:
    # If it is missing, closed to us or no valid path, whoever uses it next has the better message.
    with suppress(OSError, ValueError):
        os.close(os.open(path, os.O_RDONLY | flags))
