"""Reads users' data files as a stream, and names the file and line of whatever is wrong."""

import contextlib
import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

from drawbar import FatalError
from drawbar.train.arrays import BrokenArray, array_objects, starts_an_array
from drawbar.train.finding import find_files as find_files  # scripts may import it from here

Row = dict[str, Any]

_BLOCK = 1 << 16  # characters
_MOST_ROWS, _BATCH_BYTES = 256, 1 << 20  # of Parquet, decoded at once
_ROW_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".xlsx", ".arrow"}
_ARCHIVE_SUFFIXES = {".zst", ".zstd", ".xz", ".bz2", ".lz4", ".zip", ".7z", ".tar", ".tgz"}
# Bytes that are not UTF-8 are read as surrogates, so that their line can be named.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Shape(NamedTuple):
    """The fields of one kind of row."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    bulky: Sequence[str] = ()  # such a column of a table is not decoded, and stands in each row as True

    def fits(self, present: Collection[str]) -> bool:
        return all(map(present.__contains__, self.required))


@dataclass(frozen=True)
class Unreadable:
    """Stands for a table's value that Python cannot hold, which is a fault only in a field that is used."""

    cause: str


def bad_data(where: str | Path, problem: str) -> FatalError:
    return FatalError("BadData", f"{where}: {problem}")


def kind_of(path: Path) -> Literal["text", "jsonl", "parquet"]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _TABLE_SUFFIXES:
        raise bad_data(path, "tables are not read: save it as JSON Lines or Parquet")
    if suffix in _ARCHIVE_SUFFIXES:
        raise bad_data(path, f"{suffix} files are not read: unpack it, or compress the text alone with gzip")
    return "parquet" if suffix == ".parquet" else "jsonl" if suffix in _ROW_SUFFIXES else "text"


def text_blocks(path: Path) -> Iterator[str]:
    """A text file in blocks, with no blank lines around it and one final newline."""
    held_newlines, started = 0, False
    with reading(path):
        for block in _blocks(path):
            block = block.replace("\ufeff", "")  # joining files leaves their byte order marks
            block = block if started else block.lstrip("\n")
            if body := block.rstrip("\n"):
                yield "\n" * held_newlines + body
                held_newlines, started = 0, True
            held_newlines += len(block) - len(body)
    if started:
        yield "\n"


def read_rows(path: Path, field: str, optional: Sequence[str] = ()) -> Iterator[tuple[str, Row]]:
    """Where each row of a JSON or Parquet file is, and at least those of its fields that are named."""
    for where, row in read_shaped_rows(path, [Shape([field], optional)]):
        require_readable(row, (field, *optional), where)
        yield where, row


def read_shaped_rows(path: Path, shapes: Sequence[Shape]) -> Iterator[tuple[str, Row]]:
    """Like `read_rows`, for rows that may have any of several shapes. The first is the usual one.

    Call `require_readable` on the fields that turn out to matter.
    """
    with reading(path):
        yield from (_parquet_rows if kind_of(path) == "parquet" else _json_rows)(path, shapes)


def field_values(path: Path, field: str) -> Iterator[tuple[str, Any]]:
    """Where each row is, and what it holds in `field`."""
    return ((where, row[field]) for where, row in read_rows(path, field))


def require_readable(row: Row, fields: Iterable[str], where: str) -> None:
    for field in fields:
        if isinstance(value := row.get(field), Unreadable):
            raise bad_data(where, f"{field!r} cannot be read ({value.cause})")


def checked_text(value: Any, where: str, name: str) -> str:
    if not isinstance(value, str):
        raise bad_data(where, f"{name} must be text, not {'null' if value is None else type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise bad_data(where, f"{name} holds half of a UTF-16 surrogate pair") from None
    return value


def _json_rows(path: Path, shapes: Sequence[Shape]) -> Iterator[tuple[str, Row]]:
    for where, row in _array_rows(path) if starts_an_array(_blocks(path)) else _line_rows(path):
        _require_a_shape(shapes, row, where)
        yield where, row


def _array_rows(path: Path) -> Iterator[tuple[str, Row]]:
    try:
        yield from ((f"{path}, {place}", row) for place, row in array_objects(_blocks(path)))
    except BrokenArray as error:
        raise bad_data(f"{path}, {error.place}", error.problem) from None


def _line_rows(path: Path) -> Iterator[tuple[str, Row]]:
    with _open_text(path) as file:
        for number, line in enumerate(file, 1):
            # Joining files leaves their byte order marks at the starts of lines.
            line = line.removeprefix("\ufeff")
            if not line.strip():
                continue
            where = f"{path}, line {number}"
            _check_encoding(line, path, number)
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                detail = (
                    f"{error.msg}, column {error.pos + 1}"
                    if isinstance(error, json.JSONDecodeError)
                    else error
                )
                raise bad_data(where, f"not a JSON object on one line ({detail})") from None
            if not isinstance(row, dict):
                raise bad_data(where, "each line must be one JSON object")
            yield where, row


def _parquet_rows(path: Path, shapes: Sequence[Shape]) -> Iterator[tuple[str, Row]]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Without a buffer size, a whole row group is read at once, and that is often the whole file.
        options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
        with pyarrow.parquet.ParquetFile(path, **options) as file:
            names = file.schema_arrow.names
            _require_a_shape(shapes, names, path)
            fitting = [shape for shape in shapes if shape.fits(names)]
            wanted = {name for shape in fitting for name in (*shape.required, *shape.optional)}
            columns = [name for name in dict.fromkeys(names) if name in wanted]
            unread = {name: True for shape in fitting for name in shape.bulky if name in names}
            rows = (row for batch in _batches(file, columns) for row in _decoded(batch))
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", row | unread
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise bad_data(path, f"not a readable Parquet file ({error})") from None


def _batches(file: Any, columns: list[str]) -> Iterator[Any]:
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        rows = min(_MOST_ROWS, 1 + _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1))
        yield from file.iter_batches(batch_size=rows, row_groups=[number], columns=columns, use_threads=False)


def _decoded(batch: Any) -> list[Row]:
    with contextlib.suppress(ValueError, OverflowError):
        return list(batch.to_pylist())
    rows = zip(*(map(_value, column) for column in batch.columns), strict=True)
    return [dict(zip(batch.schema.names, row, strict=True)) for row in rows]


def _value(cell: Any) -> Any:
    try:
        return cell.as_py()
    except (ValueError, OverflowError) as error:
        return Unreadable(str(error))


def _require_a_shape(shapes: Sequence[Shape], present: Collection[str], where: str | Path) -> None:
    for shape in shapes:
        if shape.fits(present):
            return
    names = ", ".join(repr(name[:40]) for name in list(present)[:12]) or "none"
    usual, *others = (" with ".join(map(repr, shape.required)) for shape in shapes)
    instead = f". Also read: {', '.join(others)}" if others else ""
    raise bad_data(where, f"no field {usual}; the fields are {names}{instead}")


def _blocks(path: Path) -> Iterator[str]:
    line = 1
    with _open_text(path) as file:
        while block := file.read(_BLOCK):
            _check_encoding(block, path, line)
            line += block.count("\n")
            yield block


def _open_text(path: Path) -> TextIO:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig", errors="surrogateescape")
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def _check_encoding(text: str, path: Path, first_line: int) -> None:
    if match := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, match.start())
        advice = (
            "it holds a NUL, as UTF-16 and binary files do" if match[0] == "\0" else "save the file as UTF-8"
        )
        raise bad_data(f"{path}, line {line}", f"not UTF-8 text: {advice}")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Faults of the file are fatal. Those of the storage under it may pass, so they are left to a restart."""
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise bad_data(path, f"not a whole gzip file ({error})") from None
    except OSError as error:
        # Arrow reports a damaged page as an OSError with no number.
        if isinstance(error, PermissionError) or error.errno is None:
            raise bad_data(path, f"cannot be read ({error.strerror or error})") from None
        raise
