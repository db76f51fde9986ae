"""Finds the files that a job's patterns name."""

import collections
import glob
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from drawbar import FatalError, lookups
from drawbar.folder import layout
from drawbar.signs import getting_on

log = logging.getLogger(__name__)

_AT_ONCE = 1000  # names
_UNFINISHED = "_temporary"  # Spark's and Hadoop's


def find_files(patterns: Sequence[str]) -> list[Path]:
    """Each file once: in the order of the patterns, and by name within one."""
    found: dict[Path, Path] = {}
    others: list[Path] = []
    for pattern in patterns:
        literal = Path(pattern)
        lookups.refresh(literal)
        names = [pattern] if literal.is_file() else _matches(literal, others)
        files: list[Path] = []
        for path in getting_on(Path(name).absolute() for name in sorted(names)):
            (files if path.is_file() else others).append(path)
        if not files:
            raise FatalError("DataNotFound", f"train.data.files: {pattern} matches no file{_hint(literal)}")
        for path in getting_on(files):
            found.setdefault(path.resolve(), path)
    _warn_of_unread(others, found.values())
    return list(found.values())


def _matches(pattern: Path, skipped: list[Path]) -> list[str]:
    """Level by level, since the names in a folder can be trusted only once it is fresh."""
    if "\0" in str(pattern):
        return []
    names = [""]
    for part in (*pattern.parts, "*") if pattern.name == "**" else pattern.parts:
        if part == "**":
            names = [each for name in names for each in _folders_from(name, skipped)]
        else:
            levels = (os.path.join(glob.escape(name), part) for name in getting_on(names))  # noqa: PTH118
            names = [each for level in levels for each in getting_on(glob.iglob(level))]  # noqa: PTH207
            for start in getting_on(range(0, len(names), _AT_ONCE)):
                lookups.refresh(*map(Path, names[start : start + _AT_ONCE]))
    return names


def _folders_from(top: str, skipped: list[Path]) -> Iterator[str]:
    """What `**` stands for. glob would follow a link to a folder above without end."""
    waiting: list[tuple[Path, frozenset[Path]]] = [(Path(top), frozenset())]
    while waiting:
        folder, above = waiting.pop()
        lookups.refresh(folder)
        try:
            with os.scandir(folder) as listing:
                entries = {each.name: _is_folder(each) for each in getting_on(listing)}
        except (FileNotFoundError, NotADirectoryError):
            continue
        except PermissionError:
            skipped.append(folder.absolute())
            continue
        if (real := folder.resolve()) in above:
            continue
        if above and _holds_no_data(folder, entries):
            skipped += [folder.absolute()] if folder.name == _UNFINISHED else []
            continue
        yield str(folder) if above else top
        below = (name for name, is_folder in entries.items() if is_folder and not name.startswith("."))
        waiting += [(folder / name, above | {real}) for name in below]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that leads to itself, or into a closed folder
        return False


def _holds_no_data(folder: Path, names: Iterable[str]) -> bool:
    """A job would otherwise find its own checkpoints and result at its next start."""
    names = set(names)
    return (
        folder.name in (layout.SET_ASIDE, _UNFINISHED)
        or layout.step_of(folder) is not None
        or {layout.OWNER, layout.WRITING} <= names
        or ("config.json" in names and bool(names & {"model.safetensors", "model.safetensors.index.json"}))
    )


def _hint(folder: Path) -> str:
    if not folder.is_dir():
        return ""
    sizes: collections.Counter[str] = collections.Counter()
    nested = set()
    paths = (path for each in _folders_from(str(folder), []) for path in Path(each).glob("[!.]*"))
    for path in filter(Path.is_file, itertools.islice(paths, _AT_ONCE)):
        ending = "".join(path.suffixes[-2 if path.suffix == ".gz" else -1 :])
        sizes[ending] += path.stat().st_size
        nested |= {ending} if path.parent != folder else set()
    ending = max(sizes, key=sizes.__getitem__, default="")
    return f"; it is a folder, so try {folder / ('**/*' if ending in nested else '*')}{ending}"


def _warn_of_unread(others: Sequence[Path], files: Iterable[Path]) -> None:
    holding = {folder for parent in {path.parent for path in files} for folder in (parent, *parent.parents)}
    unread = [path for path in dict.fromkeys(others) if path not in holding]
    broken = [path for path in getting_on(unread) if path.is_symlink() and not path.exists()]
    folders = [path for path in getting_on(unread) if path.is_dir()]
    for kind, paths in (("links that lead nowhere", broken), ("folders from which nothing is read", folders)):
        if paths and os.environ.get("RANK", "0") == "0":
            log.warning("train.data.files matches %s: %d, such as %s", kind, len(paths), paths[0])
