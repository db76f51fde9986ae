"""Notices a data file that is not what its name says."""

import contextlib
import json
import logging
from pathlib import Path

from drawbar.train.rows import bad_data, kind_of, reading, text_blocks

log = logging.getLogger(__name__)

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_ARROW, _PARQUET = b"ARROW1\0", b"PAR1\x15"


def check_name(path: Path) -> None:
    kind = kind_of(path)
    with reading(path), path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise bad_data(path, "this is a Git LFS pointer: fetch the data with git lfs pull")
    if start.startswith(_ARROW):
        raise bad_data(path, "Arrow and Feather files are not read: save it as JSON Lines or Parquet")
    if start.startswith(_PARQUET) and kind != "parquet":
        raise bad_data(path, "this is a Parquet file: its name must end in .parquet")
    if kind == "text" and _starts_with_a_row(path):
        log.warning("%s looks like JSON Lines, but is learned as plain text: end its name in .jsonl", path)


def _starts_with_a_row(path: Path) -> bool:
    first_line = next(text_blocks(path), "").partition("\n")[0]
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(json.loads(first_line), dict)
    return False
