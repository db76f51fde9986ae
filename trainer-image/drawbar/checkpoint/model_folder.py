"""Where an export goes."""

import shutil
from pathlib import Path

from drawbar import durable
from drawbar.checkpoint.destinations import (
    checkpoint_within,
    hidden_name,
    hidden_prefix,
    make_durably,
    make_sole_staging,
)
from drawbar.checkpoint.errors import StorageError

CONFIG = "config.json"


class ModelFolder:
    """A model folder appears whole or not at all, and an earlier one stays until then."""

    def __init__(self, out: Path, replace: bool) -> None:
        self._out = out
        prefix = hidden_prefix(out)
        entries = (
            [entry for entry in out.iterdir() if not entry.name.startswith(prefix)] if out.exists() else None
        )
        if entries and not replace:
            raise StorageError(f"{out} is not empty")
        if entries and not ((out / CONFIG).exists() and any(out.glob("model*.safetensors"))):
            raise StorageError(f"{out} holds something other than a model, and is not replaced")
        if entries:
            _refuse_checkpoints_in(out)
        # An empty folder may be a mount point, or somebody's working directory, so it is filled in place.
        parent = out if entries == [] else out.parent
        make_durably(parent)
        self.staging, self._earlier = make_sole_staging(parent, prefix), parent / hidden_name(prefix)

    def commit(self) -> None:
        durable.sync(self.staging)
        if self.staging.parent == self._out:
            for entry in sorted(self.staging.iterdir(), key=lambda entry: entry.name == CONFIG):
                entry.rename(self._out / entry.name)
        elif self._out.exists():
            _refuse_checkpoints_in(self._out)  # one may have been saved there meanwhile
            self._out.rename(self._earlier)
            try:
                self.staging.rename(self._out)
            except OSError:
                self._earlier.rename(self._out)
                raise
        else:
            self.staging.rename(self._out)
        durable.sync(self.staging.parent)
        shutil.rmtree(self._earlier, ignore_errors=True)


def _refuse_checkpoints_in(out: Path) -> None:
    if found := checkpoint_within(out):
        raise StorageError(f"{out} is not replaced, as that would delete the checkpoint {found}")
