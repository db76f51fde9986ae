"""Finds out, before any GPU is taken, whether a job's pods can be created, and what they need."""

import re
from dataclasses import dataclass, field

from drawbar_api import names
from drawbar_api.job import InvalidJob, TrainingJob
from drawbar_operator.kube.client import CLAIMS, PODS, PRIORITY_CLASSES, VOLUMES, Api, ApiError, Json
from drawbar_operator.lifecycle import Problem
from drawbar_operator.placement import Request, read_request
from drawbar_operator.pods import BadTemplate, PodSettings, worker_template
from drawbar_operator.pods.worker import Gang, worker_pod

_POD_PREFIX = re.compile(r'^(pods "[^"]*" is forbidden|Pod "[^"]*" is invalid|Pod in version .*? as a Pod): ')


class Blocked(Exception):
    def __init__(self, problem: Problem) -> None:
        self.problem = problem


@dataclass
class Cleared:
    """A job whose pod the API server would accept."""

    job: TrainingJob
    pod: Json
    priority: int
    may_preempt: bool
    volumes: list[tuple[Json, Json | None]] = field(default_factory=list)
    _request: tuple[frozenset[str], Request] | None = None

    def request(self, avoid: frozenset[str]) -> Request:
        if self._request is None or self._request[0] != avoid:
            request = read_request(self.job.spec, self.pod, avoid=avoid, more_volumes=self.volumes)
            self._request = avoid, request
        return self._request[1]


def refusal(error: ApiError) -> Problem:
    message = _POD_PREFIX.sub("", error.message)
    if "quota" in message and error.code == 403:
        return Problem("QuotaExceeded", message)
    if error.code == 403 or error.is_server_fault:
        return Problem("PodRefused", message)
    return Problem("InvalidPodTemplate", f"the pod is invalid; check podTemplate and env: {message}", True)


async def clear(api: Api, job: TrainingJob, settings: PodSettings) -> Cleared:
    """By a dry run, which also adds what admission will: the priority, default requests, sidecars."""
    try:
        template = worker_template(job, settings)
        Cleared(job, template, 0, False).request(frozenset())
        sample = worker_pod(job, template, Gang("dry", 1, 1), f"drawbar-{job.metadata.uid}", 0, "node", False)
    except (BadTemplate, InvalidJob) as error:
        raise Blocked(Problem("InvalidPodTemplate", str(error), fatal=True)) from None
    try:
        admitted = await api.create(PODS, job.metadata.namespace, sample, dry_run=True)
    except ApiError as error:
        if not error.is_refusal:
            raise
        # The job's own pods may be what fills the quota. A real creation will tell.
        if "exceeded quota" not in error.message:
            raise Blocked(refusal(error)) from None
        admitted = await _with_priority(api, sample)
    spec = admitted["spec"] | {"affinity": template["spec"]["affinity"]}
    may_preempt = spec.get("preemptionPolicy") != "Never"
    return Cleared(job, admitted | {"spec": spec}, spec.get("priority", 0), may_preempt)


async def _with_priority(api: Api, pod: Json) -> Json:
    name = pod["spec"].get("priorityClassName")
    found = await api.find(PRIORITY_CLASSES, "", name) if name else None
    if found is None:
        return pod
    priority = {"priority": found["value"], "preemptionPolicy": found.get("preemptionPolicy")}
    return pod | {"spec": pod["spec"] | priority}


async def with_volumes(api: Api, cleared: Cleared) -> Cleared:
    namespace, volumes = cleared.job.metadata.namespace, []
    sources = [volume.get("persistentVolumeClaim") for volume in cleared.pod["spec"].get("volumes", [])]
    for name in dict.fromkeys(source["claimName"] for source in sources if source):
        claim = await api.find(CLAIMS, namespace, name) if name.strip(".") else None
        if claim is None or claim.get("kind") != "PersistentVolumeClaim":
            raise Blocked(Problem("ClaimNotFound", f"no PersistentVolumeClaim {name!r} in {namespace}"))
        if "deletionTimestamp" in claim["metadata"]:
            raise Blocked(Problem("ClaimNotFound", f"the PersistentVolumeClaim {name!r} is being deleted"))
        bound = claim["spec"].get("volumeName")
        volumes.append((claim, await api.find(VOLUMES, "", bound) if bound else None))
    return Cleared(cleared.job, cleared.pod, cleared.priority, cleared.may_preempt, volumes)


def kueue_objection(job: TrainingJob) -> Problem | None:
    if names.KUEUE_QUEUE_LABEL not in job.metadata.labels:
        return None
    message = (
        f"Kueue cannot admit a TrainingJob; remove the label {names.KUEUE_QUEUE_LABEL} to run outside it"
    )
    return Problem("KueueNotSupported", message)
