"""Checksums of whole files: to verify a checkpoint, and to seal the files that a framework wrote."""

import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from drawbar import durable
from drawbar.checkpoint import disk
from drawbar.checkpoint.checksums import XXH3, checksums
from drawbar.checkpoint.errors import UnsupportedState, storage_errors
from drawbar.checkpoint.lanes import CHUNK, Meter, chunks, in_lanes
from drawbar.checkpoint.manifest import FILES_FOLDER, FileRecord, Manifest, read_manifest


def verify(folder: str | os.PathLike[str]) -> Manifest:
    """Reads every byte of a checkpoint, and raises `Damaged` unless each is as it was written."""
    manifest = read_manifest(folder)
    with storage_errors():
        verify_files(Path(folder), manifest.files, Meter())
    return manifest


def check_sizes(folder: Path, files: Mapping[str, FileRecord]) -> None:
    """Finds missing and cut files without reading any."""
    for name, record in files.items():
        with disk.opened(folder, name, record.size, direct=False):
            pass


def verify_files(folder: Path, files: Mapping[str, FileRecord], meter: Meter) -> None:
    check_sizes(folder, files)
    for name, record in files.items():
        record.check(folder / name, 0, _checksums(folder, name, record.size, record.algorithm, meter))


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
    records = {}
    for name in names:
        durable.sync(folder / name)
        size = (folder / name).stat().st_size
        records[name] = FileRecord(size, XXH3, _checksums(folder, name, size, XXH3, meter))
    return records


def share_out(sizes: Mapping[str, int], ranks: int) -> list[list[str]]:
    """Gives each rank about the same number of bytes to read."""
    shares: list[list[str]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        rank = loads.index(min(loads))
        shares[rank].append(name)
        loads[rank] += sizes[name]
    return shares


def _checksums(folder: Path, name: str, size: int, algorithm: str, meter: Meter) -> str:
    found: dict[int, str] = {}

    def lane(_: int, tasks: Iterator[tuple[int, int]]) -> None:
        memory = disk.allocate(min(size, CHUNK))
        for offset, count in tasks:
            file.read(memory, count, offset)
            found[offset] = checksums(memory[:count], algorithm)
            meter.add(count)

    with disk.opened(folder, name, size) as file:
        in_lanes(chunks(size), lane)
    return "".join(found[offset] for offset in sorted(found))
