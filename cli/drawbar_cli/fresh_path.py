"""An argument that names a path which another node may have made a moment ago."""

import os
from pathlib import Path
from typing import Any

import click

from drawbar import lookups


class FreshPath(click.Path):
    def convert(
        self, value: str | os.PathLike[str], param: click.Parameter | None, ctx: click.Context | None
    ) -> Any:
        lookups.refresh(Path(value))
        return super().convert(value, param, ctx)
