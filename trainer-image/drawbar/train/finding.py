"""Finds the files that a job's patterns name."""

import collections
import errno
import glob
import itertools
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from drawbar import FatalError, lookups
from drawbar.folder import layout
from drawbar.signs import getting_on

log = logging.getLogger(__name__)

_AT_ONCE = 1000  # names
_NO_FOLDER = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES)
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
    if others and os.environ.get("RANK", "0") == "0":
        _warn_of_unread(others, [*found, *found.values()])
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
            names = [each for name in getting_on(names) for each in _matches_in(name, part)]
            for start in getting_on(range(0, len(names), _AT_ONCE)):
                lookups.refresh(*map(Path, names[start : start + _AT_ONCE]))
    return names


def _matches_in(folder: str, part: str) -> Iterator[str]:
    for name in getting_on(glob.iglob(part, root_dir=folder or None)):  # noqa: PTH207
        yield os.path.join(folder, name)  # noqa: PTH118


def _folders_from(top: str, skipped: list[Path]) -> Iterator[str]:
    """What `**` stands for. glob would follow a link to a folder above without end."""
    waiting: list[tuple[Path, frozenset[Path], bool]] = [(Path(top), frozenset(), False)]
    while waiting:
        folder, above, in_job = waiting.pop()
        lookups.refresh(folder)
        try:
            with os.scandir(folder) as listing:
                entries = {each.name: _is_folder(each) for each in getting_on(listing)}
        except OSError as error:
            if error.errno not in _NO_FOLDER:
                raise
            if error.errno == errno.EACCES:
                skipped.append(folder.absolute())
            continue
        if (real := folder.resolve()) in above or (above and _is_drawbars(folder, entries, in_job)):
            continue
        if above and (folder.name == _UNFINISHED or (in_job and _is_a_model(entries))):
            skipped.append(folder.absolute())
            continue
        yield str(folder) if above else top
        below = [name for name, is_folder in entries.items() if is_folder and not name.startswith(".")]
        in_job = in_job or any((folder / name / layout.OWNER).exists() for name in filter(_is_epoch, below))
        waiting += [(folder / name, above | {real}, in_job) for name in below]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that leads to itself, or into a closed folder
        return False


def _is_drawbars(folder: Path, names: Collection[str], in_job: bool) -> bool:
    """A job would otherwise find its own files at its next start."""
    if layout.step_of(folder) is not None:
        return "manifest.json" in names
    return in_job and (folder.name == layout.SET_ASIDE or _is_epoch(folder.name))


def _is_epoch(name: str) -> bool:
    return layout.number_in(name, "epoch") is not None


def _is_a_model(names: Collection[str]) -> bool:
    return "config.json" in names and (
        "model.safetensors" in names or "model.safetensors.index.json" in names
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
        if path.parent != folder:
            nested.add(ending)
    ending = max(sizes, key=sizes.__getitem__, default="")
    return f"; it is a folder, so try {folder / ('**/*' if ending in nested else '*')}{ending}"


def _warn_of_unread(others: Sequence[Path], files: Iterable[Path]) -> None:
    holding = {folder for parent in {path.parent for path in files} for folder in (parent, *parent.parents)}
    unread = [path for path in dict.fromkeys(others) if path not in holding]
    broken = [path for path in getting_on(unread) if path.is_symlink() and not path.exists()]
    folders = [path for path in getting_on(unread) if path.is_dir() and path.resolve() not in holding]
    for kind, paths in (("links that lead nowhere", broken), ("folders from which nothing is read", folders)):
        if paths:
            log.warning("train.data.files matches %s: %d, such as %s", kind, len(paths), paths[0])
