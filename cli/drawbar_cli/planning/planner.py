"""Asks the operator's own placement about one job, as if no other job were waiting."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from drawbar_api.job import TrainingJob
from drawbar_api.names import JOB_LABEL, KUEUE_QUEUE_LABEL
from drawbar_cli.planning.sources import Sources
from drawbar_operator.placement import (
    Demand,
    Grant,
    Node,
    Request,
    Wait,
    read_node,
    read_pod,
    read_request,
    schedule,
)
from drawbar_operator.pods import PodSettings, worker_template


class Plan(NamedTuple):
    request: Request
    workers: list[Node]
    spares: list[Node]
    # Why there are no workers.
    reason: str = ""


def make_plan(
    job: TrainingJob, namespace: str, sources: Sources, levels: Mapping[str, tuple[str, ...]]
) -> Plan:
    pod = worker_template(job, PodSettings())
    storage = {name: sources.storage(namespace, name) for name in _claim_names(pod)}
    request = read_request(job.spec, pod, more_volumes=storage.values())
    nodes = {node.name: node for node in (read_node(raw, levels) for raw in sources.nodes())}
    # A job that is running already is not in its own way.
    others = (raw for raw in sources.pods() if _job_of(raw) != (namespace, job.metadata.name))
    usage = [each for each in map(read_pod, others) if each]

    if KUEUE_QUEUE_LABEL in job.metadata.labels:
        reason = f"it has the label {KUEUE_QUEUE_LABEL}, and Drawbar does not start a job past Kueue's quota"
        return Plan(request, [], [], reason)
    for name, (claim, _) in storage.items():
        if claim is None and sources.live:
            return Plan(request, [], [], f"there is no PersistentVolumeClaim {name} in namespace {namespace}")
    if absent := _absent_references(pod, namespace, sources):
        return Plan(request, [], [], "; ".join(absent))
    decision = schedule([Demand("", job.full_name, request)], nodes.values(), usage, time.time())[""]
    if isinstance(decision, Wait):
        return Plan(request, [], [], decision.message)
    assert isinstance(decision, Grant)
    workers, spares = ([nodes[slot.node] for slot in slots] for slots in (decision.workers, decision.spares))
    return Plan(request, workers, spares)


def _absent_references(pod: dict[str, Any], namespace: str, sources: Sources) -> list[str]:
    """Admission refuses a pod that names one of these, if it is not there."""
    spec = pod["spec"]
    account = spec.get("serviceAccountName") or spec.get("serviceAccount")  # the older spelling
    references = [
        (spec.get("priorityClassName"), "PriorityClass", None),
        (spec.get("runtimeClassName"), "RuntimeClass", None),
        # Kubernetes gives every namespace this one, also a namespace that is applied with the job.
        (account != "default" and account, "ServiceAccount", namespace),
    ]
    return [
        f"there is no {kind} {name}" + (f" in namespace {scope}" if scope else "")
        for name, kind, scope in references
        if name and sources.lacks(kind, str(name), scope)
    ]


def _claim_names(pod: dict[str, Any]) -> list[str]:
    claims = (volume.get("persistentVolumeClaim") for volume in pod["spec"]["volumes"])
    return [str(claim.get("claimName")) for claim in claims if isinstance(claim, dict)]


def _job_of(pod: dict[str, Any]) -> tuple[str, str | None]:
    metadata = pod["metadata"]
    return metadata.get("namespace") or "default", (metadata.get("labels") or {}).get(JOB_LABEL)
