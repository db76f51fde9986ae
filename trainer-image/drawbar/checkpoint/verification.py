"""Checksums of whole files: to verify a checkpoint, and to seal the files that a framework wrote."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path

from drawbar import durable, lookups
from drawbar.checkpoint import disk
from drawbar.checkpoint.checksums import XXH3, checksums
from drawbar.checkpoint.errors import UnsupportedState, storage_errors
from drawbar.checkpoint.lanes import CHUNK, Meter, chunks, in_lanes
from drawbar.checkpoint.manifest import FILES_FOLDER, FileRecord, Manifest, read_manifest
from drawbar.checkpoint.open_files import OpenFiles, Source
from drawbar.checkpoint.replacement import minding_replacement


def verify(folder: str | os.PathLike[str]) -> Manifest:
    """Reads every byte of a checkpoint, and raises `Damaged` unless each is as it was written."""
    manifest = read_manifest(folder)
    check_against(folder, manifest, every_byte=True)
    return manifest


def check_against(folder: str | os.PathLike[str], manifest: Manifest, *, every_byte: bool) -> None:
    """Raises `Damaged` unless the files have the manifest's sizes and, with `every_byte`, its checksums."""
    with storage_errors(), minding_replacement(folder, manifest):
        if every_byte:
            verify_files(Path(folder), manifest.files, Meter())
        else:
            check_sizes(Path(folder), manifest.files)


def check_sizes(folder: Path, files: Mapping[str, FileRecord]) -> None:
    """Finds missing and cut files without reading any."""
    refresh_parents(folder, files)
    for name, record in files.items():
        with disk.opened(folder, name, record.size, direct=False):
            pass


def verify_files(folder: Path, files: Mapping[str, FileRecord], meter: Meter) -> None:
    def check(name: str, offset: int, data: memoryview) -> None:
        files[name].check(folder / name, offset, checksums(data, files[name].algorithm))

    check_sizes(folder, files)
    sizes = {name: record.size for name, record in files.items()}
    _scan(sizes, lambda name: disk.opened(folder, name, sizes[name]), check, meter)


def list_files(folder: Path) -> dict[str, int]:
    """The size of each file that a framework wrote. Syncs the folders that hold them."""
    sizes = {}
    unlisted = [folder / FILES_FOLDER]
    while unlisted:
        durable.sync(parent := unlisted.pop())
        for path in parent.iterdir():
            status = path.lstat()
            if stat.S_ISDIR(status.st_mode):
                unlisted.append(path)
            elif stat.S_ISREG(status.st_mode):
                sizes[path.relative_to(folder).as_posix()] = status.st_size
            else:
                raise UnsupportedState(f"{path} is not a regular file, and a checkpoint holds only those")
    return sizes


def seal_files(folder: Path, names: Sequence[str], meter: Meter) -> dict[str, FileRecord]:
    """Syncs the files, and takes their checksums."""
    refresh_parents(folder, names)
    sizes = {name: lookups.fresh_status(folder / name).st_size for name in names}
    found: dict[str, dict[int, str]] = {name: {} for name in names}

    def synced(name: str) -> AbstractContextManager[Source]:
        durable.sync(folder / name)
        return disk.opened(folder, name, sizes[name])

    def note(name: str, offset: int, data: memoryview) -> None:
        found[name][offset] = checksums(data, XXH3)

    _scan(sizes, synced, note, meter)
    return {
        name: FileRecord(sizes[name], XXH3, "".join(sums[offset] for offset in sorted(sums)))
        for name, sums in found.items()
    }


def share_out(sizes: Mapping[str, int], ranks: int) -> list[list[str]]:
    """Gives each rank about the same number of bytes to read."""
    shares: list[list[str]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        rank = loads.index(min(loads))
        shares[rank].append(name)
        loads[rank] += sizes[name]
    return shares


def refresh_parents(folder: Path, names: Iterable[str]) -> None:
    lookups.refresh(*{(folder / name).parent for name in names})


def _scan(
    sizes: Mapping[str, int],
    opened: Callable[[str], AbstractContextManager[Source]],
    look: Callable[[str, int, memoryview], None],
    meter: Meter,
) -> None:
    """Calls `look(name, offset, data)` for each chunk. The lanes run on from one file into the next."""
    # An empty file is opened like any other, since that may be what syncs it.
    tasks = [(name, *chunk) for name, size in sizes.items() for chunk in chunks(size) or [(0, 0)]]
    files = OpenFiles((name for name, _, _ in tasks), opened)

    def lane(_: int, share: Iterator[tuple[str, int, int]]) -> None:
        memory = disk.allocate(min(max(sizes.values()), CHUNK))
        for name, offset, size in share:
            files.read(name, memory, size, offset)
            look(name, offset, memory[:size])
            meter.add(size)

    with closing(files):
        in_lanes(tasks, lane)
