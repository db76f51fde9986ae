"""`save`, `async_save` and `load`, for use with no `Run` and no setup.

If there is a process group, every rank makes the same call, unless it passes `alone=True`.
"""

import os
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from drawbar.checkpoint.checkpointer import Checkpointer, StrPath
from drawbar.checkpoint.destinations import AnyPath
from drawbar.checkpoint.loading import Loaded, LoadOptions
from drawbar.checkpoint.peers import default_group
from drawbar.checkpoint.saving import Saved, SaveOptions

_kept: dict[tuple[bool, str], tuple[object, Checkpointer]] = {}
os.register_at_fork(after_in_child=_kept.clear)


def _checkpointer(alone: bool, gds: str) -> Checkpointer:
    for _, checkpointer in list(_kept.values()):
        checkpointer.wait()
    world = None if alone else default_group()
    if (alone, gds) not in _kept or _kept[alone, gds][0] is not world:
        _kept[alone, gds] = (world, Checkpointer(gds=gds, alone=alone))
    return _kept[alone, gds][1]


def save(
    state: Mapping[str, Any],
    path: StrPath,
    *,
    step: int | None = None,
    metadata: Mapping[str, Any] | None = None,
    per_rank: Collection[str] = (),
    gds: str = "Preferred",
    alone: bool = False,
) -> Saved:
    """Writes a durable checkpoint at `path`. One that is already there stays until the new one is whole."""
    return _checkpointer(alone, gds)._save(state, AnyPath(Path(path)), SaveOptions(step, metadata, per_rank))


def async_save(
    state: Mapping[str, Any],
    path: StrPath,
    *,
    step: int | None = None,
    metadata: Mapping[str, Any] | None = None,
    per_rank: Collection[str] = (),
    gds: str = "Preferred",
    alone: bool = False,
    overlap: bool = False,
) -> Future[Saved]:
    """Like `save`, but returns as soon as the state has been copied, if there is memory for a copy.

    With `overlap` it returns sooner: the parameters and state of the optimizers in `state` are copied during
    the next forward and backward pass. Until then only an optimizer's step, which waits, may change them.
    """
    options = SaveOptions(step, metadata, per_rank)
    return _checkpointer(alone, gds)._start_save(state, AnyPath(Path(path)), options, overlap)


def load(
    state: Mapping[str, Any],
    path: StrPath,
    *,
    partial: bool = False,
    gds: str = "Preferred",
    alone: bool = False,
) -> Loaded:
    """Loads in place. An empty `state` gets everything; with `partial`, it may leave out top-level keys."""
    return _checkpointer(alone, gds)._load(state, path, LoadOptions(partial, may_skip=False))
