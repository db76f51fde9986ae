import json
from pathlib import Path
from typing import Any

import click

from drawbar_cli.checkpoints import checkpoints_in
from drawbar_cli.errors import AnswerIsNo, BadInput
from drawbar_cli.fresh_path import FreshPath
from drawbar_cli.terminal import printable


@click.command()
@click.argument("checkpoint", type=FreshPath(exists=True, file_okay=False, path_type=Path))
@click.argument("out", type=FreshPath(file_okay=False, path_type=Path))
@click.option(
    "--config",
    type=FreshPath(exists=True, path_type=Path),
    help="The model's config.json, or its folder, if the checkpoint does not have one.",
)
@click.option("--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), help="Convert the weights.")
@click.option("--key", default="model", show_default=True, help="The model's key in the saved state.")
@click.option(
    "--published",
    is_flag=True,
    help="Name and cut the weights as the model is published, for readers other than transformers 5.",
)
def command(
    checkpoint: Path, out: Path, config: Path | None, dtype: str | None, key: str, published: bool
) -> None:
    """Write a checkpoint's weights as a Hugging Face model folder.

    CHECKPOINT is a checkpoint, or a job's folder, of which the newest is taken.
    """
    from drawbar.checkpoint import CheckpointError, Damaged

    checkpoint = checkpoints_in(checkpoint)[-1]
    described = _read_config(config) if config else None
    try:
        from drawbar.checkpoint.export import export

        export(checkpoint, out, config=described, dtype=dtype, key=key, published=published)
    except ModuleNotFoundError as error:
        extra = "train" if published else "runtime"
        raise BadInput(f"export needs {error.name}: install Drawbar with its extra `{extra}`") from None
    except CheckpointError as error:
        raise (AnswerIsNo if isinstance(error, Damaged) else BadInput)(printable(str(error))) from None
    click.echo(printable(f"Exported {checkpoint} to {out}"))


def _read_config(path: Path) -> dict[str, Any]:
    path = path / "config.json" if path.is_dir() else path
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(printable(f"{path} cannot be read as JSON: {error}")) from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise BadInput(printable(f"{path} is not a model's config.json: it has no model_type"))
    return config
