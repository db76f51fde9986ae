import click

from drawbar_cli.errors import AnswerIsNo
from drawbar_cli.jobs.waiting import wait_options, wait_until
from drawbar_cli.kube import Kube, cluster_options
from drawbar_cli.terminal import printable


@click.command("suspend")
@click.argument("name")
@wait_options
@cluster_options
def command(kube: Kube, name: str, wait: bool, timeout: float) -> None:
    """Stop a job at a checkpoint, and free its GPUs."""
    from drawbar_cli.jobs import access

    job = access.find(kube, name)
    # Any edit would revive a job that has failed.
    if job.has_ended:
        raise AnswerIsNo(f"{job.name} has already ended ({job.state})")
    job = access.edit(kube, job, {"spec": {"suspend": True}})
    if not wait:
        click.echo(f"Asked {job.name} to suspend.")
        return
    job = wait_until(
        kube, job, lambda j: j.has_ended or (j.is_seen and j.status.phase == "Suspended"), timeout
    )
    if job.has_ended:
        raise AnswerIsNo(f"{job.name} ended first ({job.state})")
    saved, step = job.status.checkpoint, job.status.progress.step if job.status.progress else 0
    kept = f"Its checkpoint is {printable(saved.path)}." if saved else "It has no checkpoint."
    if not (saved or job.status.progress) and "checkpoint" in job.raw["spec"]:
        kept = "It has reported no checkpoint, though its folder may hold some."
    lost = step - (saved.step if saved else 0)
    click.echo(
        f"Suspended {job.name}. {kept}" + (f" It will make {lost:,} step(s) again." if lost > 0 else "")
    )
