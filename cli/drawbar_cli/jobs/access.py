"""Reads and edits TrainingJobs, and says what is wrong when there is none."""

import re
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from drawbar_api import names
from drawbar_api.status import JobStatus
from drawbar_cli.errors import BadInput
from drawbar_cli.kube import Json, Kube, Refused
from drawbar_cli.terminal import printable

_GROUP = f"/apis/{names.API_VERSION}"
_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?")
# As kubectl prints and takes them: tj/llama, trainingjob.drawbar.dev/llama.
_KIND_PREFIX = re.compile(rf"^(tj|trainingjobs?(\.{re.escape(names.GROUP)})?)/", re.IGNORECASE)


@dataclass(frozen=True)
class Job:
    """The spec stays raw, since the cluster's may have fields that this version does not know."""

    raw: Json
    status: JobStatus

    @classmethod
    def read(cls, raw: Json) -> "Job":
        try:
            return cls(raw, JobStatus.model_validate(raw.get("status", {})))
        except ValidationError as error:
            name, problem = raw["metadata"]["name"], error.errors()[0]
            field = ".".join(map(str, problem["loc"]))
            raise BadInput(printable(f"cannot read status.{field} of {name}: {problem['msg']}")) from None

    @property
    def metadata(self) -> Json:
        return dict(self.raw["metadata"])

    @property
    def name(self) -> str:
        return str(self.metadata["name"])

    @property
    def namespace(self) -> str:
        return str(self.metadata["namespace"])

    @property
    def is_seen(self) -> bool:
        """The status describes the latest edit."""
        return bool(self.status.observed_generation >= self.metadata["generation"])

    @property
    def has_ended(self) -> bool:
        return self.is_seen and self.status.finished

    @property
    def state(self) -> str:
        """The phase, and why."""
        if self.status.phase is None:
            return "not yet seen by the operator"
        return printable(": ".join(filter(None, [self.status.phase, self.status.message])))

    def wanted(self, field: str, default: int) -> int:
        return int(self.raw["spec"].get("workers", {}).get(field, default))


@dataclass(frozen=True)
class Worker:
    uid: str
    pod: str
    label: str  # an index, or "spare"
    node: str
    state: str
    has_log: bool
    is_running: bool

    @property
    def order(self) -> tuple[bool, int]:
        return (False, int(self.label)) if self.label.isdecimal() else (True, 0)


def find(kube: Kube, name: str) -> Job:
    name = _KIND_PREFIX.sub("", name)
    if not _NAME.fullmatch(name):
        raise BadInput(f"{name!r} cannot be the name of a job")
    if raw := kube.get(f"{_collection(kube.namespace)}/{name}"):
        return Job.read(raw)
    _require_drawbar(kube)
    raise BadInput(f"no job {name} in namespace {kube.namespace}")


def find_all(kube: Kube, namespace: str | None) -> list[Job]:
    try:
        return [Job.read(raw) for raw in kube.list(_collection(namespace))]
    except Refused as error:
        if error.status == 404:
            _require_drawbar(kube)
        raise


def refresh(kube: Kube, job: Job) -> Job | None:
    """None once it is deleted, even if another has taken its name."""
    raw = kube.get(f"{_collection(job.namespace)}/{job.name}")
    return Job.read(raw) if raw and raw["metadata"]["uid"] == job.metadata["uid"] else None


def edit(kube: Kube, job: Job, changes: Json) -> Job:
    return Job.read(kube.patch(f"{_collection(job.namespace)}/{job.name}", changes))


def workers(kube: Kube, job: Job) -> list[Worker]:
    """By index and then by age, with the spares last."""
    pods = kube.list(
        f"/api/v1/namespaces/{job.namespace}/pods", labelSelector=f"{names.JOB_LABEL}={job.name}"
    )
    owned = [
        pod
        for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])
        if any(owner["uid"] == job.metadata["uid"] for owner in pod["metadata"].get("ownerReferences", []))
    ]
    return sorted(map(_worker, owned), key=lambda worker: worker.order)


def event_messages(kube: Kube, job: Job, reason: str) -> list[str]:
    selector = f"involvedObject.uid={job.metadata['uid']},reason={reason}"
    events = kube.list(f"/api/v1/namespaces/{job.namespace}/events", fieldSelector=selector)
    return [event["message"] for event in events]


def is_outage(error: BadInput) -> bool:
    """Of an error from `Kube`: whether the same request may yet succeed."""
    return not isinstance(error, Refused) or error.status == 429 or error.status >= 500


def _worker(pod: Json) -> Worker:
    metadata, status = pod["metadata"], pod.get("status", {})
    trainer: Any = next((c for c in status.get("containerStatuses", []) if c["name"] == names.CONTAINER), {})
    container = trainer.get("state", {})
    state = container.get("waiting", {}).get("reason") or status.get("phase", "Pending")
    return Worker(
        uid=metadata["uid"],
        pod=metadata["name"],
        label=metadata["labels"].get(names.WORKER_LABEL, names.SPARE),
        node=pod["spec"].get("nodeName", ""),
        state="Terminating" if "deletionTimestamp" in metadata else state,
        has_log="running" in container or "terminated" in container,
        is_running="running" in container,
    )


def _collection(namespace: str | None) -> str:
    if namespace is None:
        return f"{_GROUP}/{names.PLURAL}"
    if not _NAME.fullmatch(namespace):
        raise BadInput(f"{namespace!r} cannot be the name of a namespace")
    return f"{_GROUP}/namespaces/{namespace}/{names.PLURAL}"


def _require_drawbar(kube: Kube) -> None:
    if kube.get(_GROUP) is None:
        raise BadInput(
            "this cluster has no TrainingJob resource: install Drawbar's chart, or check --context"
        )
