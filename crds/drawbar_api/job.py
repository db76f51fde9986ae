"""The TrainingJob resource as a whole, and how it is read from JSON."""

import posixpath
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from drawbar_api.base import Model, ObjectName, Rule
from drawbar_api.spec import JobSpec
from drawbar_api.status import JobStatus

_LABEL_VALUE_LENGTH = 63


class InvalidJob(ValueError):
    """The message names each field that is wrong."""


class Metadata(Model):
    model_config = ConfigDict(extra="ignore")

    name: ObjectName
    namespace: Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$")] = "default"
    uid: str = ""
    generation: int = 1
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] = Field(default={})
    annotations: dict[str, str] = Field(default={})


class TrainingJob(Model):
    """A distributed training job that is placed by topology, checkpointed, and recovered."""

    api_version: Literal["drawbar.dev/v1alpha1"]
    kind: Literal["TrainingJob"]
    metadata: Metadata
    spec: JobSpec
    """What to train, on what, and how to keep it going."""
    status: JobStatus = JobStatus()
    """What the job is doing, written by the operator."""

    rules = (
        Rule(
            f"metadata.name can have at most {_LABEL_VALUE_LENGTH} characters, because it labels the pods",
            f"size(self.metadata.name) <= {_LABEL_VALUE_LENGTH}",
            lambda job: len(job.metadata.name) <= _LABEL_VALUE_LENGTH,
        ),
    )

    @property
    def full_name(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def folder(self) -> str | None:
        """The job's checkpoint folder, from the volume's root."""
        checkpoint = self.spec.checkpoint
        return None if checkpoint is None else posixpath.normpath(checkpoint.sub_path or self.full_name)


def parse_job(raw: Any) -> TrainingJob:
    """Judges a job as the API server does."""
    try:
        return TrainingJob.model_validate(_without_nulls(raw), by_name=False)
    except ValidationError as error:
        raise InvalidJob("; ".join(map(_describe, error.errors()))) from None


def _without_nulls(value: Any) -> Any:
    """The API server drops null fields, such as a bare `env:`. In a model's config, null is a value."""
    if isinstance(value, dict):
        return {k: v if k == "config" else _without_nulls(v) for k, v in value.items() if v is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _describe(error: ErrorDetails) -> str:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        message = "unknown field"
    elif error["type"] == "string_type" and isinstance(error["input"], int | float):
        message = "must be text: put it in quotes"
    elif error["type"] == "model_type":
        message = "must be a mapping"
    elif error["type"] == "string_pattern_mismatch" and "(ms|s|m|h)" in message:
        message = "must be a duration such as 90s, 15m or 1h30m"
    elif error["type"] == "string_pattern_mismatch" and "[-a-z0-9]" in message:
        message = "must be a Kubernetes name: lower-case letters and digits, with '-' between them"
    return f"{path.removeprefix('.')}: {message}" if path else message
