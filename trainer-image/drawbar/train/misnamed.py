"""Notices a data file that is not what its name says."""

import contextlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

from drawbar.signs import getting_on
from drawbar.train.rows import bad_data, kind_of, reading, text_blocks

log = logging.getLogger(__name__)

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_ARROW, _PARQUET = b"ARROW1\0", b"PAR1\x15"


def check_names(files: Sequence[Path]) -> None:
    for path in getting_on(files):
        _refuse_other_formats(path)
    if rows := [path for path in getting_on(files) if kind_of(path) == "text" and _starts_with_a_row(path)]:
        others = f", and so do {len(rows) - 1} more" if len(rows) > 1 else ""
        log.warning("%s looks like JSON Lines%s: unless named .jsonl, it is learned as text", rows[0], others)


def _refuse_other_formats(path: Path) -> None:
    kind = kind_of(path)
    with reading(path), path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise bad_data(path, "this is a Git LFS pointer: fetch the data with git lfs pull")
    if start.startswith(_ARROW):
        raise bad_data(path, "Arrow and Feather files are not read: save it as JSON Lines or Parquet")
    if start.startswith(_PARQUET) and kind != "parquet":
        raise bad_data(path, "this is a Parquet file: its name must end in .parquet")


def _starts_with_a_row(path: Path) -> bool:
    first_line = next(text_blocks(path), "").partition("\n")[0]
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(json.loads(first_line), dict)
    return False
