from typing import TYPE_CHECKING

import click

from drawbar_cli.errors import AnswerIsNo
from drawbar_cli.jobs.waiting import wait_options, wait_until
from drawbar_cli.kube import Kube, cluster_options
from drawbar_cli.terminal import printable

if TYPE_CHECKING:
    from drawbar_cli.jobs.access import Job

# Reasons to be Queued that pass by themselves, and soon.
_BRIEF_WAITS = ("Pending", "PodsLeaving", "Preempting")


@click.command("resume")
@click.argument("name")
@wait_options
@cluster_options
def command(kube: Kube, name: str, wait: bool, timeout: float) -> None:
    """Let a suspended job carry on.

    It waits until the job trains, or has to queue.
    """
    from drawbar_cli.jobs import access

    job = access.find(kube, name)
    if not job.raw["spec"].get("suspend"):
        if job.has_ended:
            advice = "To run it again, delete the job alone, not its claim, and apply it anew"
            raise AnswerIsNo(f"{job.name} is not suspended: it has ended ({job.state}). {advice}")
        click.echo(f"{job.name} is not suspended ({job.state}).")
        return
    job = access.edit(kube, job, {"spec": {"suspend": False}})
    if not wait:
        click.echo(f"Asked {job.name} to resume.")
        return
    job = wait_until(kube, job, _has_settled, timeout)
    if job.status.phase == "Failed":
        raise AnswerIsNo(f"{job.name} did not resume ({job.state})")
    source = f" from {printable(job.status.resumed_from)}" if job.status.resumed_from else ""
    click.echo(
        f"Resumed {job.name}{source}." if job.status.phase == "Running" else f"{job.name} is {job.state}"
    )


def _has_settled(job: "Job") -> bool:
    placed = job.status.condition("Placed")
    must_queue = job.status.phase == "Queued" and placed is not None and placed.reason not in _BRIEF_WAITS
    return job.has_ended or (job.is_seen and (job.status.phase == "Running" or must_queue))
