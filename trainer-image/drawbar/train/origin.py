"""Which model a job began with. It cannot be edited, but a job that is made again may name another."""

import json
import os
from pathlib import PurePath
from typing import Any

from drawbar import FatalError
from drawbar_api import names
from drawbar_api.train import Train


def origin(spec: Train, volume: str) -> dict[str, Any]:
    """`train.model`, the same wherever the volume is mounted."""
    return _portable(spec.model.to_json(), volume)


def _portable(model: dict[str, Any], volume: str) -> dict[str, Any]:
    if not model.get("pretrained"):
        return model
    path, volume = PurePath(os.path.normpath(model["pretrained"])), os.path.normpath(volume)
    on_volume = path.is_relative_to(volume)
    return model | {"pretrained": str(names.VOLUME_ROOT / path.relative_to(volume) if on_volume else path)}


def require_same_origin(saved: Any, now: dict[str, Any], volume: str = names.VOLUME_ROOT) -> None:
    """`saved` is None in checkpoints of earlier releases, and in some has the volume's own path."""
    if saved is not None and now not in (saved, _portable(saved, volume)):
        raise FatalError(
            "CheckpointMismatch",
            f"train.model is {json.dumps(now)}, but the job's checkpoints are of {json.dumps(saved)}. "
            "To start over, give the job another name or checkpoint.subPath. "
            "To go on from those checkpoints, also name one in checkpoint.initFrom",
        )
