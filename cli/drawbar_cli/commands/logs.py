import click

from drawbar_cli.errors import BadInput
from drawbar_cli.kube import Kube, cluster_options


@click.command("logs")
@click.argument("name")
@click.option(
    "--worker",
    "only",
    type=click.IntRange(min=0),
    multiple=True,
    metavar="INDEX",
    help="Only this one; repeatable.",
)
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends, also through replaced pods.")
@click.option(
    "--tail", type=click.IntRange(0, 2**31), metavar="LINES", help="Begin with each worker's last lines."
)
@cluster_options
def command(kube: Kube, name: str, only: tuple[int, ...], follow: bool, tail: int | None) -> None:
    """Print the output of a job's workers."""
    from drawbar_cli.jobs import access
    from drawbar_cli.jobs.logs import MOST_FOLLOWED, Logs

    job = access.find(kube, name)
    count = job.wanted("count", 1)
    if only and max(only) >= count:
        raise BadInput(f"{job.name} has no worker {max(only)}: its last is {count - 1}")
    if follow and (len(set(only)) or count) > MOST_FOLLOWED:
        raise BadInput(f"at most {MOST_FOLLOWED} workers can be followed at once: choose some with --worker")
    logs = Logs(kube, job, only, tail)
    if follow:
        logs.follow()
    else:
        logs.print()
