"""Where and when to save: from the agent, else the environment, else the script's own arguments."""

import os
from pathlib import Path

from drawbar import link, lookups
from drawbar.folder import Owner
from drawbar.signs import FatalError
from drawbar_api import names, wire

DEFAULT_EVERY_SECONDS = 15 * 60


def from_arguments(
    directory: str | os.PathLike[str] | None,
    every_steps: int | None,
    every_seconds: float | None,
    keep_last: int,
    keep_every_steps: int | None,
) -> wire.Checkpointing | None:
    counts = {"every_steps": every_steps, "keep_last": keep_last, "keep_every_steps": keep_every_steps}
    for name, count in counts.items():
        if (count is not None or name == "keep_last") and (type(count) is not int or count < 1):
            raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}")
    if every_seconds is not None and not (isinstance(every_seconds, int | float) and every_seconds > 0):
        raise ValueError(f"every_seconds must be a number above 0, not {every_seconds!r}")
    if directory is None:
        return None
    if not os.fspath(directory):
        raise ValueError("directory is empty: name a folder, or pass None to save nothing")
    lookups.refresh(path := Path(directory).expanduser())
    path = path.resolve()
    return wire.Checkpointing(
        root=str(path.parent),
        folder=path.name,
        job="",
        job_uid="",
        job_created=0,
        every_steps=every_steps,
        every_seconds=every_seconds or (None if every_steps else DEFAULT_EVERY_SECONDS),
        keep_last=keep_last,
        keep_every_steps=keep_every_steps,
    )


class Settings:
    def __init__(self, agent: link.Link, own: wire.Checkpointing | None) -> None:
        self._agent = agent
        self.in_job = agent.connected or names.ATTEMPT_ENV in os.environ
        if agent.connected:
            self.at_start = agent.orders.checkpointing
        elif text := os.environ.get(names.CHECKPOINTING_ENV):
            self.at_start = wire.decode(wire.Checkpointing, text)
        elif link.LINK_ENV in os.environ:
            raise FatalError(
                "AgentUnreachable",
                "this process did not inherit the agent's socket: start the script as the job's command or "
                "with exec, not through a program that closes file descriptors",
            )
        else:
            self.at_start = None if self.in_job else own

    @property
    def live(self) -> wire.Checkpointing | None:
        """For timing and retention, which may change at any moment."""
        return self.at_start and (self._agent.orders.checkpointing or self.at_start)

    @property
    def directory(self) -> Path | None:
        return Path(self.at_start.root, self.at_start.folder) if self.at_start else None


def job_checkpointing() -> wire.Checkpointing | None:
    """None outside a job, and in one with no `spec.checkpoint`."""
    return Settings(link.current(), None).at_start


def claimant(checkpointing: wire.Checkpointing) -> Owner:
    attempt = int(os.environ.get(names.ATTEMPT_ENV, 0))
    return Owner(checkpointing.job, checkpointing.job_uid, checkpointing.job_created, attempt)
