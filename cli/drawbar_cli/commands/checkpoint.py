import secrets
import time
from typing import TYPE_CHECKING

import click

from drawbar_api.names import CHECKPOINT_REQUEST_ANNOTATION
from drawbar_cli.errors import AnswerIsNo, BadInput
from drawbar_cli.jobs.waiting import wait_options, wait_until
from drawbar_cli.kube import Kube, cluster_options
from drawbar_cli.terminal import printable

if TYPE_CHECKING:
    from drawbar_cli.jobs.access import Job

# The event that gives the reason for a refusal is written just after the status.
_EVENT_LOOKS, _EVENT_PAUSE = 15, 0.2


@click.command("checkpoint")
@click.argument("name")
@wait_options
@cluster_options
def command(kube: Kube, name: str, wait: bool, timeout: float) -> None:
    """Save a checkpoint of a job now, and print its path. Training goes on.

    The path is from the volume's root. Exit status 1 if none could be saved.
    """
    from drawbar_cli.jobs import access

    job = access.find(kube, name)
    if "checkpoint" not in job.raw["spec"]:
        raise AnswerIsNo(f"{job.name} has no spec.checkpoint, so there is nowhere to save")
    request = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(3)}"
    job = access.edit(kube, job, {"metadata": {"annotations": {CHECKPOINT_REQUEST_ANNOTATION: request}}})
    if not wait:
        click.echo(f"Asked {job.name} for a checkpoint.", err=True)
        return
    if job.status.phase == "Running" and job.status.progress is None and "train" not in job.raw["spec"]:
        click.echo(f"{job.name} has reported no step. Only a script in a drawbar.Run can save.", err=True)
    earlier = job.status.control.answered_request

    def is_answered(current: "Job") -> bool:
        # Someone else's request may have replaced this one. It was made later, so its answer will do.
        latest = current.metadata.get("annotations", {}).get(CHECKPOINT_REQUEST_ANNOTATION, request)
        return current.status.control.answered_request in {request, latest} - {earlier}

    job = wait_until(kube, job, is_answered, timeout)
    answered, saved = job.status.control.answered_request, job.status.checkpoint
    if saved is None or saved.request != answered:
        raise AnswerIsNo(printable(_refusal(kube, job, answered)))
    click.echo(printable(saved.path))


def _refusal(kube: Kube, job: "Job", request: str | None) -> str:
    from drawbar_cli.jobs import access

    for _ in range(_EVENT_LOOKS):
        try:
            messages = access.event_messages(kube, job, "CheckpointRefused")
        except BadInput:
            break
        for message in messages:
            if reason := message.partition(f"{request!r}: ")[2]:
                return f"no checkpoint was saved: {reason}"
        time.sleep(_EVENT_PAUSE)
    return "no checkpoint was saved; the job's events say why"
