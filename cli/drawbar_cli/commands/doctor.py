from pathlib import Path

import click

from drawbar_cli.errors import BadInput
from drawbar_cli.fresh_path import FreshPath


@click.command()
@click.option(
    "--dir",
    "directory",
    type=FreshPath(exists=True, file_okay=False, path_type=Path),
    help="Measure this folder's speed and try GDS in it, with a scratch file of 256 MiB.",
)
def command(directory: Path | None) -> None:
    """Show this machine's GPU links, and whether GDS really works."""
    from drawbar.checkpoint.errors import CheckpointError
    from drawbar.checkpoint.gds import GdsProof, prove_gds
    from drawbar.checkpoint.rate import measure_rate
    from drawbar.probe.nvml import survey
    from drawbar_cli import diagnosis

    machine = survey()
    click.echo(diagnosis.gpus(machine))
    gds = None if machine.gpus else False
    if directory is None:
        click.echo("\nStorage: not tried. Give --dir to measure a folder and try GDS in it.")
    else:
        try:
            rate = measure_rate(directory)
        except (OSError, CheckpointError) as error:
            raise BadInput(f"cannot measure {directory}: {error}") from None
        proof = prove_gds(directory) if machine.gpus else GdsProof(False, "it needs an NVIDIA GPU")
        click.echo(f"\n{diagnosis.storage(directory, rate, proof)}")
        gds = proof.proven
    if machine.gpus:
        click.echo(f"\n{diagnosis.node_labels(machine, gds)}")
