"""Tells a checkpoint that was replaced under its readers from one that is damaged, or from a mixture."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from drawbar.checkpoint.errors import Damaged, StorageError
from drawbar.checkpoint.manifest import Manifest, read_manifest

Sighting = tuple[str, str, int]  # a path, and the checksum and world size of the manifest there


def sighting(folder: Path, manifest: Manifest) -> Sighting:
    return str(folder.absolute()), manifest.checksum, manifest.world_size


def differ_at_one_path(sightings: list[Sighting]) -> bool:
    """Each rank checks its bytes by its own reading of the manifest, so a mixture would pass as sound.

    Only what ranks saved alone may differ, since each node may keep its own on a disk of its own.
    """
    first: dict[str, tuple[int, str, int]] = {}
    differ = False
    for rank, (path, checksum, world_size) in enumerate(sightings):
        other, expected, other_world_size = first.setdefault(path, (rank, checksum, world_size))
        if checksum != expected:
            if max(world_size, other_world_size) > 1:
                raise StorageError(
                    f"ranks {other} and {rank} found different checkpoints at {path}: either it was "
                    "replaced during the load, or they do not share this folder (alone=True allows that)"
                )
            differ = True
    return differ


def require_unreplaced(folder: str | os.PathLike[str], manifest: Manifest) -> None:
    if read_manifest(folder).checksum != manifest.checksum:
        raise StorageError(f"{folder} was replaced while it was being read")


@contextmanager
def minding_replacement(folder: str | os.PathLike[str], manifest: Manifest) -> Iterator[None]:
    """New files fail an old manifest's checks, and that must not condemn them."""
    try:
        yield
    except Damaged:
        with suppress(Damaged):  # the first finding says more
            require_unreplaced(folder, manifest)
        raise
