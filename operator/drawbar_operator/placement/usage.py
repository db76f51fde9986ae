"""The room that a pod takes, whoever owns it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from drawbar_api.units import parse_time
from drawbar_operator.placement.resources import Resources, pod_requests
from drawbar_operator.pods import pinned_node
from drawbar_operator.pods.ownership import owning_job


@dataclass(frozen=True, slots=True)
class Usage:
    namespace: str
    name: str
    node: str
    resources: Resources
    # The UID of the TrainingJob that owns the pod.
    job: str | None = None
    # When a terminating pod's grace ends.
    gone_by: float | None = None


def read_pod(raw: Mapping[str, Any]) -> Usage | None:
    """None for a pod that takes no room, or that cannot be understood."""
    try:
        return parse_pod(raw)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        return None


def parse_pod(raw: Mapping[str, Any]) -> Usage | None:
    metadata, spec, status = raw["metadata"], raw["spec"], raw.get("status") or {}
    if status.get("phase") in ("Succeeded", "Failed"):
        return None
    owner = owning_job(metadata)
    job = owner["uid"] if owner else None
    # A pod is nominated for the room that kube-scheduler has cleared for it by preemption.
    node = spec.get("nodeName") or (job and pinned_node(dict(raw))) or status.get("nominatedNodeName")
    if not node:
        return None
    deleted = metadata.get("deletionTimestamp")
    return Usage(
        namespace=metadata.get("namespace") or "default",
        name=metadata["name"],
        node=node,
        resources=pod_requests(spec),
        job=job,
        gone_by=parse_time(deleted) if deleted else None,
    )
