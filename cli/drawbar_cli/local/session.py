"""One `drawbar run`, from the manifest to the exit status."""

import asyncio
import contextlib
import fcntl
import importlib.util
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from drawbar.agent.output import write_stdout
from drawbar_api.job import InvalidJob, TrainingJob
from drawbar_api.manifests import read_job
from drawbar_api.status import JobStatus
from drawbar_cli.errors import AnswerIsNo, BadInput
from drawbar_cli.local import gpus
from drawbar_cli.local.display import Display, open_display
from drawbar_cli.local.driver import Driver
from drawbar_cli.local.launch import Launch
from drawbar_cli.local.manifest import ignored_fields, localize
from drawbar_cli.shells import shell_remarks

LOCK_FILE = ".drawbar-run.lock"


def run(manifest: str, volume: Path, simulate_gpus: bool) -> int:
    home = os.path.expanduser("~")  # noqa: PTH111 - Path raises for a user who has none
    try:
        written = read_job(manifest)
        job = localize(written, str(volume), str(uuid.uuid4()), time.time(), home)
        launch = Launch(job, volume, gpus.allot(job.spec, simulate_gpus))
        launch.variables({})  # refuses a bad `env` before anything starts
    except InvalidJob as error:
        raise BadInput(str(error)) from None
    for module in ("torch", "transformers") if job.spec.train else ():
        if importlib.util.find_spec(module) is None:
            raise BadInput(f"spec.train needs {module}: install drawbar with its [train] extra")

    with _locked(volume, job) as lock, tempfile.TemporaryDirectory() as private, open_display() as display:
        if job.spec.placement.gds == "Required":
            gpus.require_gds(volume)
            launch = replace(launch, allotment=replace(launch.allotment, gds="All"))
        for notice in _notices(written, launch.allotment):
            display.say(notice)
        status = asyncio.run(_drive(launch, display, Path(private), lock))
    for line in _last_words(written, status):
        Display().say(line)
    write_stdout(status.model_dump_json(exclude={"control"}, exclude_none=True).encode() + b"\n")
    return 0 if status.phase == "Succeeded" else 1


async def _drive(launch: Launch, display: Display, private: Path, lock: int | None) -> JobStatus:
    return await Driver(launch, display, private, lock).run()


@contextlib.contextmanager
def _locked(volume: Path, job: TrainingJob) -> Iterator[int | None]:
    folder = volume / (job.folder or "")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666) if job.folder else None
    except FileExistsError:
        raise BadInput(f"{folder} is not a folder") from None
    except OSError as error:
        raise BadInput(f"cannot use {folder}: {error.strerror}") from None
    try:
        if lock is not None:
            _take(lock, folder)
        yield lock
    finally:
        if lock is not None:
            os.close(lock)


def _take(lock: int, folder: Path) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise AnswerIsNo(
            f"another `drawbar run` is using {folder}, or its workers are still stopping"
        ) from None
    except OSError as error:
        raise BadInput(f"cannot lock {folder}: {error.strerror}") from None


def _notices(job: TrainingJob, allotment: gpus.Allotment) -> Iterator[str]:
    if ignored := ignored_fields(job.spec):
        yield f"Ignored without a cluster: {', '.join(ignored)}"
    if job.spec.checkpoint is None:
        yield "Nothing is saved: the job has no spec.checkpoint"
    yield from (f"In spec.command, {remark}" for remark in shell_remarks(job.spec))
    if allotment.simulated:
        yield "The GPUs are simulated: ranks train on the CPU"
    if (size := len(allotment.devices)) < job.spec.workers.count:
        yield f"This machine has GPUs for {size} of the {job.spec.workers.count} workers"


def _last_words(job: TrainingJob, status: JobStatus) -> Iterator[str]:
    if status.phase != "Suspended":
        return
    last = status.last_interruption
    if job.spec.suspend:
        yield "Not started: the manifest has suspend: true"
    elif status.checkpoint:
        lost = f", and {last.lost_steps} later step(s) are lost" if last and last.lost_steps else ""
        yield f"Stopped. Step {status.checkpoint.step} is saved{lost}; the same command resumes from it"
    elif job.spec.launch == "PerPod":
        yield "Stopped. With launch: PerPod, only the workers' own output tells what they saved"
    else:
        yield "Stopped, with no new checkpoint"
