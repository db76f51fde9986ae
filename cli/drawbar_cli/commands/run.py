"""`drawbar run`"""

import sys
from pathlib import Path

import click

from drawbar_api import names
from drawbar_cli.errors import BadInput


@click.command()
@click.argument("job", metavar="JOB")
@click.option(
    "--dir",
    "folder",
    required=True,
    metavar="DIR",
    help=f"Stands for the checkpoint volume, and for {names.VOLUME_ROOT} in the manifest's paths.",
)
@click.option(
    "--simulate-gpus",
    is_flag=True,
    envvar=names.SIMULATED_GPUS_ENV,
    help="Train on the CPU even though the job asks for GPUs.",
)
def command(job: str, folder: str, simulate_gpus: bool) -> None:
    """Run a job's manifest on this machine, with no cluster.

    Failed ranks are restarted from the newest checkpoint. Ctrl-C saves and stops, and the same command
    then resumes. The last line on standard output is the job's status as JSON.
    """
    if sys.platform != "linux":
        raise BadInput("drawbar run needs Linux")
    if not folder:
        raise BadInput("--dir is empty: name a folder")
    volume = Path(folder).expanduser().absolute()
    if (shown := str(volume).encode(errors="replace").decode()) != str(volume):
        raise BadInput(f"the path of --dir is not UTF-8: {shown}")
    from drawbar_cli.local.session import run

    sys.exit(run(job, volume, simulate_gpus))
