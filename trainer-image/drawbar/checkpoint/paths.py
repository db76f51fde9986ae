"""A path as a script gives it."""

import os
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    """`~` is the home folder, unless a folder of that name is here: earlier releases saved into one."""
    given = Path(path)
    if str(given).startswith("~") and not Path(given.parts[0]).exists():
        return Path(os.path.expanduser(given))  # noqa: PTH111 - Path raises for a user who has none
    return given
