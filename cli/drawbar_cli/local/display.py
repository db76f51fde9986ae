"""Events and progress, on standard error. The workers' own output goes to standard output."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence

from drawbar.agent.output import write_stdout
from drawbar_api.status import JobStatus
from drawbar_operator.lifecycle import Event

_PLAIN_SECONDS = 10


def figures(status: JobStatus) -> str:
    progress, checkpoint = status.progress, status.checkpoint
    parts = [
        progress and progress.loss and f"loss {progress.loss}",
        progress and progress.validation_loss and f"validation {progress.validation_loss}",
        progress and progress.tokens_per_second and f"{progress.tokens_per_second:,} tokens/s",
        checkpoint and f"saved {checkpoint.step}",
    ]
    return ", ".join(part for part in parts if isinstance(part, str))


def steps(status: JobStatus) -> str:
    if (progress := status.progress) is None:
        return ""
    return f"step {progress.step}" + (f"/{progress.total_steps}" if progress.total_steps else "")


class Display:
    """Plain lines, for a log."""

    def __init__(self) -> None:
        self._line, self._line_at = "", -float("inf")

    def say(self, message: str) -> None:
        with contextlib.suppress(OSError):  # a terminal that has hung up must not end the planned stop
            sys.stderr.write(f"drawbar: {message}\n")  # in one piece, or a worker's line could split it
            sys.stderr.flush()

    def write(self, lines: bytes) -> None:
        write_stdout(lines)

    def show(self, status: JobStatus, events: Sequence[Event]) -> None:
        for event in events:
            if event.reason != "AvoidingNode":  # there is no other
                self.say(event.message)
        self._show_progress(status)

    def _show_progress(self, status: JobStatus) -> None:
        training = status.phase == "Running"
        line = ", ".join(filter(None, [steps(status), figures(status)])) if training else status.message
        if line and line != self._line and time.monotonic() - self._line_at >= _PLAIN_SECONDS:
            self._line, self._line_at = line, time.monotonic()
            if status.phase != "Queued":
                self.say(line)


class Bar(Display):
    """A progress bar, which stays below what else is written to the terminal."""

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        super().__init__()
        self._shares_terminal = sys.stdout.isatty()
        self._encoding = sys.stdout.encoding  # the workers' too, as they share the locale
        self.bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.TimeRemainingColumn(compact=True),
            progress.TextColumn("{task.fields[detail]}", markup=False),
            console=Console(stderr=True, soft_wrap=True),
            redirect_stdout=self._shares_terminal,
            refresh_per_second=2,
        )
        self._task = self.bar.add_task("Starting", total=None, detail="")
        self._attempt = 0

    def write(self, lines: bytes) -> None:
        if not self._shares_terminal:
            return super().write(lines)
        with contextlib.suppress(OSError):
            sys.stdout.write(lines.decode(self._encoding, errors="replace"))
        return None

    def _show_progress(self, status: JobStatus) -> None:
        progress = status.progress
        step = progress.step if progress else 0
        with contextlib.suppress(OSError):
            if status.phase == "Running" and status.attempt != self._attempt:
                self._attempt = status.attempt
                self.bar.reset(self._task, completed=step)  # a restore is no measure of speed
            self.bar.update(
                self._task,
                description=f"{status.phase} {steps(status)}",
                total=progress.total_steps if progress else None,
                completed=step,
                detail=(figures(status) or status.message) if status.phase == "Running" else status.message,
            )


@contextlib.contextmanager
def open_display() -> Iterator[Display]:
    if not sys.stderr.isatty():
        yield Display()
        return
    display = Bar()
    display.bar.start()
    try:
        yield display
    finally:
        with contextlib.suppress(OSError):
            display.bar.stop()
