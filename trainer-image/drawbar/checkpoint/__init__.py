"""Checkpoints that are whole or absent, checked when read, and loadable at any sharding.

What needs torch is imported on first use, so that reading a manifest stays quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

from drawbar.checkpoint.errors import (
    CheckpointError,
    Damaged,
    GdsUnproven,
    NewerFormat,
    RankLost,
    StateMismatch,
    StorageError,
    UnsupportedState,
)
from drawbar.checkpoint.manifest import Manifest, read_manifest
from drawbar.checkpoint.verification import verify

if TYPE_CHECKING:
    from drawbar.checkpoint.checkpointer import Checkpointer
    from drawbar.checkpoint.loading import Loaded, read_per_rank
    from drawbar.checkpoint.saving import Saved
    from drawbar.checkpoint.standalone import async_save, load, save

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "Damaged",
    "GdsUnproven",
    "Loaded",
    "Manifest",
    "NewerFormat",
    "RankLost",
    "Saved",
    "StateMismatch",
    "StorageError",
    "UnsupportedState",
    "async_save",
    "load",
    "read_manifest",
    "read_per_rank",
    "save",
    "verify",
]

_NEEDS_TORCH = {
    "Checkpointer": "checkpointer",
    "Loaded": "loading",
    "Saved": "saving",
    "async_save": "standalone",
    "load": "standalone",
    "read_per_rank": "loading",
    "save": "standalone",
}


def __getattr__(name: str) -> Any:
    if name not in _NEEDS_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_NEEDS_TORCH[name]}"), name)
