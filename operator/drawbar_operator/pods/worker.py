"""One pod of a gang, and the objects that some gangs need beside their pods."""

import math
from dataclasses import dataclass
from typing import Any

from drawbar_api import names
from drawbar_api.job import TrainingJob
from drawbar_api.units import parse_duration
from drawbar_operator.pods.binding import pinned_and_gated
from drawbar_operator.pods.merge import merge
from drawbar_operator.pods.template import literal_env, owner_reference

Json = dict[str, Any]

MASTER_PORT = 29500
NVLINK_CLAIM = "drawbar-nvlink"


@dataclass(frozen=True)
class Gang:
    """What the pods that are created together share."""

    serial: str
    workers: int
    attempt: int
    spans_nvlink_domain: bool = False


def worker_label(index: int | None) -> str:
    return names.SPARE if index is None else str(index)


def companion_name(job: TrainingJob) -> str:
    """Not the job's own name, which may hold dots or start with a digit, as a Service's cannot."""
    return f"drawbar-{job.metadata.uid}"


def per_pod_environment(job: TrainingJob, index: int, gang: Gang, master_addr: str) -> dict[str, str]:
    return {
        "PET_NNODES": str(gang.workers),
        "PET_NODE_RANK": str(index),
        "PET_NPROC_PER_NODE": str(job.spec.workers.ranks),
        "PET_MASTER_ADDR": master_addr,
        "PET_MASTER_PORT": str(MASTER_PORT),
        # Or torchrun kills its ranks 30 s after SIGTERM, in the middle of their save.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(math.ceil(parse_duration(job.spec.recovery.grace_period))),
        names.ATTEMPT_ENV: str(gang.attempt),
    }


def worker_pod(
    job: TrainingJob, template: Json, gang: Gang, name: str, index: int | None, node: str, gds: bool
) -> Json:
    spec = pinned_and_gated(template["spec"], node)
    container = dict(spec["containers"][0])
    values = {}
    if gds and job.spec.workers.gpus_per_worker and job.spec.placement.gds != "Ignored":
        values["NVIDIA_GDS"] = "enabled"
    if job.spec.launch == "PerPod":
        # Host names differ from gang to gang, so that pods of two attempts can never meet.
        spec |= {"hostname": f"worker-{index}-{gang.serial}", "subdomain": companion_name(job)}
        master = f"worker-0-{gang.serial}.{companion_name(job)}"
        values |= per_pod_environment(job, index or 0, gang, master)
    container["env"] = merge(literal_env(values), container["env"], "env")
    if gang.spans_nvlink_domain:
        claim = {"name": NVLINK_CLAIM, "resourceClaimTemplateName": companion_name(job)}
        spec["resourceClaims"] = [*spec.get("resourceClaims", []), claim]
        claims = [*container["resources"].get("claims", []), {"name": NVLINK_CLAIM}]
        container["resources"] = container["resources"] | {"claims": claims}
    labels = template["metadata"]["labels"] | {names.WORKER_LABEL: worker_label(index)}
    return template | {
        "metadata": template["metadata"] | {"name": name, "labels": labels},
        "spec": spec | {"containers": [container, *spec["containers"][1:]]},
    }


def _companion(job: TrainingJob, api_version: str, kind: str, spec: Json) -> Json:
    metadata = {
        "name": companion_name(job),
        "labels": {names.JOB_LABEL: job.metadata.name},
        "ownerReferences": [owner_reference(job)],
    }
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def headless_service(job: TrainingJob) -> Json:
    """Gives PerPod workers their host names. Agents meet by address and need none."""
    selector = {names.JOB_LABEL: job.metadata.name}
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
    return _companion(job, "v1", "Service", spec)


def compute_domain(job: TrainingJob) -> Json:
    """Opens NVLink between nodes to the pods that claim it. No node count: it follows the pods."""
    spec = {"numNodes": 0, "channel": {"resourceClaimTemplate": {"name": companion_name(job)}}}
    return _companion(job, "resource.nvidia.com/v1beta1", "ComputeDomain", spec)
