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
    model: dict[str, Any] = spec.model.to_json()
    if spec.model.pretrained:
        path = PurePath(os.path.normpath(spec.model.pretrained))
        on_volume = path.is_relative_to(volume)
        model["pretrained"] = str(names.VOLUME_ROOT / path.relative_to(volume) if on_volume else path)
    return model


def require_same_origin(saved: Any, now: dict[str, Any]) -> None:
    """`saved` is None in checkpoints of earlier releases."""
    if saved is not None and saved != now:
        raise FatalError(
            "CheckpointMismatch",
            f"train.model is {json.dumps(now)}, but the job's checkpoints are of {json.dumps(saved)}. "
            "To start over, give the job another name or checkpoint.subPath. "
            "To go on from those checkpoints, also name one in checkpoint.initFrom",
        )
