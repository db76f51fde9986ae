"""`status --watch`: redraws on a terminal, and prints each change anywhere else."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from drawbar_cli.errors import AnswerIsNo, BadInput
from drawbar_cli.jobs import access, view
from drawbar_cli.jobs.access import Job, Worker
from drawbar_cli.jobs.curve import Curve
from drawbar_cli.kube import Json, Kube, Refused
from drawbar_cli.terminal import printable

_PAUSE_SECONDS = 1.0
_CURVE_HEIGHT, _CURVE_WIDTH, _HEADINGS_WIDTH = 6, 80, 14
# A pipe has no width, and nothing in it should be cut off.
_PIPE_WIDTH = 4096


def open_console() -> Console:
    console = Console()
    return console if console.is_terminal else Console(width=_PIPE_WIDTH)


def show(console: Console, content: RenderableType) -> None:
    with console.capture() as captured:
        console.print(content)
    click.echo("\n".join(line.rstrip() for line in captured.get().split("\n")), nl=False, color=True)


def as_json(raw: Json, indent: int | None = None) -> str:
    """ASCII only, so that it is safe on a terminal too."""
    return json.dumps(raw, indent=indent)


def job_list(jobs: list[Job]) -> Json:
    return {"apiVersion": "v1", "kind": "List", "items": [job.raw for job in jobs]}


def visible_workers(kube: Kube, job: Job) -> list[Worker]:
    """Someone who may read jobs but not pods still gets the rest."""
    try:
        return access.workers(kube, job)
    except Refused as error:
        if error.status != 403:
            raise
        return []


class Screen:
    def __init__(self, console: Console, live: Live | None, output: str) -> None:
        self._console, self._live, self._output = console, live, output
        self._raw: Json | None = None
        self._content: RenderableType = Text()
        self._trouble = ""

    def update(self, raw: Json, content: RenderableType) -> None:
        changed, self._raw, self._content, self._trouble = raw != self._raw, raw, content, ""
        if self._live:
            self._live.update(content, refresh=True)
        elif changed and self._output == "json":
            click.echo(as_json(raw))
        elif changed:
            show(self._console, Group(content, Text()))

    def complain(self, trouble: str) -> None:
        line = printable(f"Trying again: {trouble}")
        if self._live:
            self._live.update(Group(self._content, Text(line, "red")), refresh=True)
        elif not self._trouble:
            click.echo(line, err=True)
        self._trouble = trouble


@contextlib.contextmanager
def _screen(console: Console, output: str) -> Iterator[Screen]:
    redraws = console.is_terminal and not console.is_dumb_terminal and output != "json"
    with Live(console=console, auto_refresh=False) if redraws else contextlib.nullcontext() as live:
        yield Screen(console, live, output)


def _keep_looking(screen: Screen, look: Callable[[], Any]) -> None:
    """Until `look` returns true. Jobs outlast the API server's outages, so a watch does too."""
    while True:
        try:
            if look():
                return
        except BadInput as error:
            if not access.is_outage(error):
                raise
            screen.complain(error.message)
        time.sleep(_PAUSE_SECONDS)


def watch_all(kube: Kube, namespace: str | None, output: str) -> None:
    console = open_console()
    with _screen(console, output) as screen:

        def look() -> None:
            jobs = access.find_all(kube, namespace)
            screen.update(job_list(jobs), view.listing(jobs, namespace is None, time.time()))

        look()
        _keep_looking(screen, look)


def watch_one(kube: Kube, job: Job, output: str) -> Job:
    """Returns the job once it has ended."""
    console, curve, workers = open_console(), Curve(), visible_workers(kube, job)
    with _screen(console, output) as screen:

        def look() -> bool:
            nonlocal job, workers
            if (current := access.refresh(kube, job)) is None:
                raise AnswerIsNo(f"{job.name} was deleted")
            # A large job's pods are megabytes, so they are listed only when something has happened.
            if current.raw != job.raw:
                workers = visible_workers(kube, current)
            job = current
            if (progress := job.status.progress) and progress.loss:
                with contextlib.suppress(ValueError):
                    curve.add(progress.step, float(progress.loss))
            lines = curve.draw(min(console.width - _HEADINGS_WIDTH, _CURVE_WIDTH), _CURVE_HEIGHT)
            screen.update(job.raw, view.detail(job, workers, time.time(), lines))
            return job.has_ended

        _keep_looking(screen, look)
    return job
