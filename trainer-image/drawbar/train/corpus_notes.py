"""What a corpus's folder holds beside its tokens. Those of earlier releases have none of it."""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path

from drawbar import lookups
from drawbar.train.cache import has_the_sizes_in

_SIZES, _WARNINGS = "sizes.json", "warnings.json"
_MOST_WARNINGS = 50
_OF_THE_DATA = [f"drawbar.train.{name}" for name in ("cautions", "corpus", "misnamed")]


def record_sizes(folder: Path) -> None:
    sizes = {path.name: path.stat().st_size for path in sorted(folder.iterdir())}
    (folder / _SIZES).write_text(json.dumps(sizes))


def has_its_sizes(folder: Path) -> bool:
    if (folder / _SIZES).exists():
        return has_the_sizes_in(folder / _SIZES)
    try:
        return all(lookups.fresh_status(folder / name).st_size for name in ("corpus.json", "tokens"))
    except FileNotFoundError:
        return False


class _Keeper(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.name in _OF_THE_DATA and len(self.messages) < _MOST_WARNINGS:
            self.messages.append(record.getMessage())


@contextlib.contextmanager
def warnings_kept_in(folder: Path) -> Iterator[list[str]]:
    """Or only the first job to use the data would be told. Yields those given so far."""
    keeper, logger = _Keeper(), logging.getLogger("drawbar.train")
    logger.addHandler(keeper)
    try:
        yield keeper.messages
    finally:
        logger.removeHandler(keeper)
    keep_warnings(folder, keeper.messages)


def keep_warnings(folder: Path, messages: list[str]) -> None:
    (folder / _WARNINGS).write_text(json.dumps(list(dict.fromkeys(messages))))


def kept_warnings(folder: Path) -> list[str]:
    try:
        return list(json.loads((folder / _WARNINGS).read_bytes()))
    except (FileNotFoundError, ValueError):  # a damaged part is found later, and made again
        return []
