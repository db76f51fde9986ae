"""A job's spec in the terms that agents and ranks take."""

import json

from drawbar_api import wire
from drawbar_api.job import TrainingJob
from drawbar_api.spec import JobSpec
from drawbar_api.units import parse_time
from drawbar_operator.revisions import digest, once_per_spec

_BUILT_IN_TRAINER = ("python", "-m", "drawbar.train")


@once_per_spec
def program(spec: JobSpec) -> wire.Program:
    command = tuple(spec.command or _BUILT_IN_TRAINER)
    train = json.dumps(spec.train.to_json()) if spec.train else None
    preload = None if spec.recovery.preload is None else tuple(spec.recovery.preload)
    revision = digest([command, spec.workers.ranks, preload, train])
    return wire.Program(revision, command, spec.workers.ranks, preload, train)


def checkpointing(job: TrainingJob, root: str) -> wire.Checkpointing | None:
    checkpoint, created = job.spec.checkpoint, job.metadata.creation_timestamp
    if checkpoint is None or job.folder is None:
        return None
    return wire.Checkpointing(
        root=root,
        folder=job.folder,
        job=job.full_name,
        job_uid=job.metadata.uid,
        job_created=parse_time(created) if created else 0,
        every_steps=checkpoint.every_steps,
        every_seconds=checkpoint.every_seconds,
        keep_last=checkpoint.keep_last,
        keep_every_steps=checkpoint.keep_every_steps,
        init_from=checkpoint.init_from.path if checkpoint.init_from else None,
        init_weights_only=bool(checkpoint.init_from and checkpoint.init_from.weights_only),
        rewind_to=checkpoint.rewind_to,
        gds=job.spec.placement.gds,
    )
