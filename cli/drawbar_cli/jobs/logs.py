"""The output of a job's workers, also across pods that are replaced."""

import queue
import re
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import click

from drawbar_api import names
from drawbar_cli.errors import AnswerIsNo, BadInput
from drawbar_cli.jobs import access
from drawbar_cli.jobs.access import Job, Worker
from drawbar_cli.kube import Kube, Refused
from drawbar_cli.terminal import printable

# Each is a connection through the API server to a kubelet.
MOST_FOLLOWED = 64
_LOOK_SECONDS = 1.0
# A stream from a dead node never ends.
_LAST_WORDS_SECONDS = 5.0
_LONG_SILENCE_SECONDS = 2.5  # a dead node on the same subnet is given up after 3 s
_COLOURS = ("cyan", "green", "yellow", "magenta", "blue")
_STYLE_OR_ERASE = re.compile(r"\x1b\[[0-9;]*[mK]")
_STAMPED = re.compile(r"(\d{4}-\d\d-\d\dT\S+) (.*)", re.DOTALL)


def as_text(line: str) -> str:
    """What a terminal would be left showing, without colours. Other escapes are spelled out."""
    last_drawn = _STYLE_OR_ERASE.sub("", line).rstrip("\r").rpartition("\r")[2]
    return "\t".join(map(printable, last_drawn.split("\t")))


@dataclass
class _Stream:
    worker: Worker
    tail: int | None
    thread: threading.Thread | None = None
    stamp: str = ""  # of the newest line read
    is_over: bool = False


class Logs:
    def __init__(self, kube: Kube, job: Job, only: Collection[int], tail: int | None) -> None:
        self._kube, self._job, self._only, self._tail = kube, job, set(map(str, only)), tail
        self._streams: dict[str, _Stream] = {}
        self._heard: queue.Queue[tuple[_Stream, str | BadInput]] = queue.Queue(10_000)

    def print(self) -> None:
        workers, unread = self._chosen(), 0
        if not workers:
            raise AnswerIsNo(f"no such worker of {self._job.name} has a log now ({self._job.state})")
        silent_nodes: set[str] = set()
        for worker in workers:
            try:
                if worker.node in silent_nodes:
                    raise BadInput(f"not asked, as another on {worker.node} gave no answer")
                for line in self._whole_log(worker, silent_nodes):
                    self._show(worker, line)
            except BadInput as error:
                self._complain(worker, error)
                unread += 1
        if unread:
            raise AnswerIsNo(f"{unread} of {len(workers)} logs could not be read")

    def _whole_log(self, worker: Worker, silent_nodes: set[str]) -> Iterator[str]:
        """A node that fails after a long silence would keep each of its other workers waiting as long."""
        asked = time.monotonic()
        try:
            for line in self._kube.lines(self._path(worker), **self._query(self._tail)):
                yield line
                asked = time.monotonic()
        except BadInput as error:
            if _may_be_the_nodes(error) and time.monotonic() - asked >= _LONG_SILENCE_SECONDS:
                silent_nodes.add(worker.node)
            raise

    def follow(self) -> None:
        """Until the job has ended or is deleted."""
        self._open_streams(self._tail)
        while True:
            self._relay(_LOOK_SECONDS)
            try:
                current = access.refresh(self._kube, self._job)
                self._open_streams(None)
            except BadInput as error:
                if not access.is_outage(error):
                    raise
                continue
            if current is None or current.has_ended:
                break
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        while time.monotonic() < deadline and (
            any(map(_is_open, self._streams.values())) or self._heard.qsize()
        ):
            if self._relay(0.05):
                deadline = time.monotonic() + _LAST_WORDS_SECONDS

    def _chosen(self) -> list[Worker]:
        workers = [w for w in access.workers(self._kube, self._job) if w.has_log and w.label != names.SPARE]
        return [worker for worker in workers if not self._only or worker.label in self._only]

    def _open_streams(self, tail: int | None) -> None:
        for worker in self._chosen():
            stream = self._streams.setdefault(worker.uid, _Stream(worker, tail))
            stream.worker = worker  # a resize may have changed its index
            if not (stream.is_over or _is_open(stream)):
                stream.thread = threading.Thread(target=self._read, args=(stream,), daemon=True)
                stream.thread.start()

    def _read(self, stream: _Stream) -> None:
        """A stream of a container that was still running may have been cut, so it is opened again."""
        worker = stream.worker
        try:
            for line in self._new_lines(stream):
                self._heard.put((stream, line))
            stream.is_over = not worker.is_running
        except BadInput as error:
            if not access.is_outage(error):
                self._heard.put((stream, error))

    def _new_lines(self, stream: _Stream) -> Iterator[str]:
        known = stream.stamp
        query = self._query(None) | {"sinceTime": known} if known else self._query(stream.tail)
        for line in self._kube.lines(self._path(stream.worker), follow="true", timestamps="true", **query):
            # A line with no stamp is the kubelet's own, about a container that has gone.
            if (match := _STAMPED.fullmatch(line)) and match[1] > known:
                stream.stamp = max(stream.stamp, match[1])
                yield match[2]

    def _relay(self, seconds: float) -> bool:
        """Whether anything was heard."""
        deadline, heard = time.monotonic() + seconds, False
        while (left := deadline - time.monotonic()) > 0:
            try:
                stream, message = self._heard.get(timeout=left)
            except queue.Empty:
                break
            heard = True
            if isinstance(message, str):
                self._show(stream.worker, message)
            elif _is_forbidden(message):
                raise message
        return heard

    def _show(self, worker: Worker, line: str) -> None:
        colour = _COLOURS[worker.order[1] % len(_COLOURS)]
        prefix = "" if len(self._only) == 1 else click.style(f"[{worker.label}] ", fg=colour)
        click.echo(prefix + as_text(line))

    def _complain(self, worker: Worker, error: BadInput) -> None:
        if _is_forbidden(error):
            raise error
        click.echo(printable(f"No log of worker {worker.label}: {error.message}"), err=True)

    def _path(self, worker: Worker) -> str:
        return f"/api/v1/namespaces/{self._job.namespace}/pods/{worker.pod}/log"

    @staticmethod
    def _query(tail: int | None) -> dict[str, str]:
        return {"container": names.CONTAINER} | ({} if tail is None else {"tailLines": str(tail)})


def _is_open(stream: _Stream) -> bool:
    return stream.thread is not None and stream.thread.is_alive()


def _is_forbidden(error: BadInput) -> bool:
    return isinstance(error, Refused) and error.status in (401, 403)


def _may_be_the_nodes(error: BadInput) -> bool:
    """The API server answers 500 for a kubelet that it cannot reach, and otherwise when it is itself busy."""
    return not isinstance(error, Refused) or error.status == 500
