"""Which files of a model's folder hold its weights."""

import json
import logging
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
    if _SINGLE in files and _SINGLE not in shards:
        return [_SINGLE]
    return [file for file in files if not shards or file == _INDEX or file in shards]


def weight_files(folder: Path) -> list[Path]:
    names = indexed(folder) or [_SINGLE]
    if _SINGLE not in names and (folder / _SINGLE).exists():
        log.warning("%s has both %s and shards. As in transformers, the shards are not used", folder, _SINGLE)
        names = [_SINGLE]
    for name in names:
        if not (folder / name).exists():
            raise bad_model(f"{folder} has no {name}. Weights are read from safetensors, never from pickles")
    return [folder / name for name in names]
