"""Waits for the operator to act on an edit."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from drawbar_api.units import format_duration, parse_duration
from drawbar_cli.errors import AnswerIsNo, BadInput
from drawbar_cli.kube import Kube
from drawbar_cli.terminal import printable

if TYPE_CHECKING:
    from drawbar_cli.jobs.access import Job

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0


def wait_options(command: Callable[..., Any]) -> Callable[..., Any]:
    command = click.option(
        "--timeout",
        type=parse_duration,
        default="30m",
        show_default=True,
        metavar="DURATION",
        help="Give up waiting after this long. The request stands.",
    )(command)
    return click.option("--wait/--no-wait", default=True, help="Wait for the outcome (default).")(command)


def wait_until(kube: Kube, job: "Job", is_done: Callable[["Job"], bool], timeout: float) -> "Job":
    """Meanwhile it says on standard error what the job is doing."""
    from drawbar_cli.jobs import access

    deadline, pause, said = time.monotonic() + timeout, _FIRST_PAUSE, ""
    outage = ""
    while not is_done(job):
        state = outage or (job.state if job.is_seen else "the operator has not seen the edit")
        if time.monotonic() >= deadline:
            raise AnswerIsNo(f"gave up after {format_duration(timeout)} ({state}); the request stands")
        if pause == _LONGEST_PAUSE and state != said:
            click.echo(f"Waiting ({state})", err=True)
            said = state
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
        try:
            current, outage = access.refresh(kube, job), ""
        except BadInput as error:
            if not access.is_outage(error):
                raise
            current, outage = job, printable(error.message)
        if current is None:
            raise AnswerIsNo(f"{job.name} was deleted")
        job = current
    return job
