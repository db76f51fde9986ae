import dataclasses
import json
from pathlib import Path

import click

from drawbar.folder.layout import SET_ASIDE, committed_steps, epochs, is_checkpoint, others_in, step_name
from drawbar_cli.checkpoints import Summary, advice_on_jobs_below, summarize
from drawbar_cli.errors import AnswerIsNo, BadInput
from drawbar_cli.fresh_path import FreshPath
from drawbar_cli.terminal import printable


@click.command()
@click.argument("folder", metavar="DIR", type=FreshPath(exists=True, file_okay=False, path_type=Path))
@click.option("--verify", is_flag=True, help="Read every byte and compare the checksums.")
@click.option("--tensors", is_flag=True, help="List the tensors of one checkpoint.")
@click.option("-o", "--output", type=click.Choice(["table", "json"]), default="table")
def command(folder: Path, verify: bool, tensors: bool, output: str) -> None:
    """List and check the checkpoints in DIR, or the one that DIR is.

    Without --verify, only the manifest and the files' sizes are checked.
    """
    try:
        found = _find(folder)
        set_aside = sorted(path.name for path in (folder / SET_ASIDE).glob("*"))
    except OSError as error:
        raise BadInput(printable(str(error))) from None
    if tensors and found != [folder]:
        raise BadInput("--tensors needs one checkpoint, not a folder of them")
    # A running job may prune a checkpoint while it is being read.
    summaries = [s for path in found if not (s := summarize(path, verify)).problem or path.exists()]
    listed = _tensors(folder) if tensors and summaries and not summaries[0].problem else []

    if output == "json":
        document = {"checkpoints": [dataclasses.asdict(s) for s in summaries], "setAside": set_aside}
        click.echo(json.dumps(document | ({"tensors": listed} if tensors else {}), indent=2))
    else:
        _print_table(["CHECKPOINT", "STEP", "SAVED", "RANKS", "SIZE", "IO", "STATE"], [*map(_row, summaries)])
        if listed:
            click.echo()
            _print_table(["TENSOR", "DTYPE", "SHAPE", "PIECES"], [list(row.values()) for row in listed])
        if set_aside:
            click.echo(printable(f"In {SET_ASIDE}/: {', '.join(set_aside)}"))

    if problems := [printable(summary.problem) for summary in summaries if summary.problem]:
        damaged = any(summary.state == "damaged" for summary in summaries)
        raise (AnswerIsNo if damaged else BadInput)("\n".join(problems))


def _find(folder: Path) -> list[Path]:
    if is_checkpoint(folder):
        return [folder]
    steps = [folder / step_name(step) for step in committed_steps(folder)]
    found = list(dict.fromkeys([*steps, *others_in(folder)]))
    if not found and not epochs(folder):
        raise BadInput(
            printable(f"{folder} is not a checkpoint, and holds none{advice_on_jobs_below(folder)}")
        )
    return found


def _tensors(folder: Path) -> list[dict[str, object]]:
    from drawbar.checkpoint import read_manifest

    return [
        {"name": name, "dtype": record.dtype, "shape": list(record.shape), "pieces": len(record.pieces)}
        for name, record in read_manifest(folder).tensors.items()
    ]


def _row(summary: Summary) -> list[object]:
    name = Path(summary.path).absolute().name
    return [name, summary.step, summary.time, summary.ranks, _size(summary.bytes), summary.io, summary.state]


def _size(count: int | None) -> str:
    if count is None:
        return ""
    power = min(4, max(1, (count.bit_length() - 1) // 10))
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB"


def _print_table(heading: list[str], rows: list[list[object]]) -> None:
    lines = [heading, *([printable(str(c)) if c not in (None, "") else "-" for c in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
