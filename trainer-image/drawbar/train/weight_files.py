"""Which files of a model's folder hold its weights."""

import json
import logging
import posixpath
from collections.abc import Collection
from pathlib import Path

from drawbar.train.config import bad_model, blaming_the_model

log = logging.getLogger(__name__)

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def indexed(folder: Path) -> list[str]:
    """Empty if there is no index."""
    if not (folder / _INDEX).exists():
        return []
    with blaming_the_model():
        return sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))


def used(shards: list[str], files: list[str]) -> list[str]:
    """Those of `files` that `weight_files` needs, given the index's `shards`. All, if there is no telling."""
    named = set(map(posixpath.normpath, shards))
    if _is_overruled(named, has_single=_SINGLE in files):
        return [_SINGLE]
    return [file for file in files if not named or file == _INDEX or file in named]


def absent_shards(folder: Path) -> list[str]:
    """Those that the index names and `weight_files` would miss."""
    names = indexed(folder)
    if _is_overruled(names, has_single=(folder / _SINGLE).exists()):
        return []
    return [name for name in names if not (folder / name).exists()]


def _is_overruled(shards: Collection[str], has_single: bool) -> bool:
    return has_single and _SINGLE not in shards


def weight_files(folder: Path) -> list[Path]:
    names = indexed(folder) or [_SINGLE]
    if _is_overruled(names, has_single=(folder / _SINGLE).exists()):
        log.warning("%s has both %s and shards. As in transformers, the shards are not used", folder, _SINGLE)
        names = [_SINGLE]
    for name in names:
        if not (folder / name).exists():
            raise bad_model(f"{folder} has no {name}. Weights are read from safetensors, never from pickles")
    return [folder / name for name in names]
