"""What all of a job's pods have in common."""

import math
from dataclasses import dataclass
from typing import Any

from drawbar_api import names, wire
from drawbar_api.job import TrainingJob
from drawbar_api.units import parse_duration
from drawbar_operator.orders import checkpointing
from drawbar_operator.pods.merge import BadTemplate, merge
from drawbar_operator.revisions import pod_revision

Json = dict[str, Any]

_TOKEN_FOLDER = "/var/run/drawbar"
_EXIT_SECONDS = 10  # after the checkpoint, for the ranks and the agent to leave
_IMAGE_GROUP = 65532
_RESERVED_IN_POD = {
    "nodeName": "Drawbar chooses the nodes; use nodeSelector or affinity",
    "activeDeadlineSeconds": "use spec.activeDeadlineSeconds",
    "priorityClassName": "use spec.priorityClassName",
}
_RESERVED_IN_CONTAINER = {"command": "use spec.command", "args": "use spec.command"}


@dataclass(frozen=True)
class PodSettings:
    trainer_image: str = "drawbar-trainer"
    image_pull_policy: str = ""
    image_pull_secrets: tuple[str, ...] = ()
    operator_address: str = ""
    operator_ca: str = ""
    simulated_gpus: bool = False


def literal_env(values: dict[str, str]) -> list[Json]:
    """Kubernetes would expand `$(NAME)` in these."""
    return [{"name": name, "value": value.replace("$", "$$")} for name, value in values.items()]


def worker_template(job: TrainingJob, settings: PodSettings) -> Json:
    """A pod with no name, index or node. Its first container is the trainer."""
    template = job.spec.pod_template or {}
    if unknown := template.keys() - {"metadata", "spec"}:
        raise BadTemplate(f"podTemplate.{min(unknown)} is unknown: a pod template has metadata and spec")
    pod: Json = merge(_base_pod(job, settings), template)
    spec, container = pod["spec"], pod["spec"]["containers"][0]
    _refuse_reserved(job, pod)
    if "image" not in container:
        _use_default_image(spec, container, settings)
    if job.spec.launch == "PerRank":
        container["command"] = ["python", "-P", "-m", "drawbar.agent"]
    else:
        container["command"] = job.spec.command
    if job.spec.priority_class_name:
        spec["priorityClassName"] = job.spec.priority_class_name
    pod["metadata"] = {
        "namespace": job.metadata.namespace,
        "labels": pod["metadata"]["labels"] | {names.JOB_LABEL: job.metadata.name},
        "annotations": pod["metadata"]["annotations"] | {names.REVISION_ANNOTATION: pod_revision(job.spec)},
        "ownerReferences": [owner_reference(job)],
    }
    return {"apiVersion": "v1", "kind": "Pod", **pod}


def owner_reference(job: TrainingJob) -> Json:
    return {
        "apiVersion": names.API_VERSION,
        "kind": names.KIND,
        "name": job.metadata.name,
        "uid": job.metadata.uid,
        "controller": True,
    }


def _base_pod(job: TrainingJob, settings: PodSettings) -> Json:
    # A container's own /dev/shm is 64 MiB, too small for NCCL and for data loaders.
    volumes: dict[str, Json] = {"/dev/shm": {"name": "drawbar-shm", "emptyDir": {"medium": "Memory"}}}
    if job.spec.checkpoint:
        claim = {"claimName": job.spec.checkpoint.claim_name}
        volumes[names.VOLUME_ROOT] = {"name": "drawbar-checkpoints", "persistentVolumeClaim": claim}
    if job.spec.launch == "PerRank":
        token = {"serviceAccountToken": {"audience": names.TOKEN_AUDIENCE, "path": "token"}}
        volumes[_TOKEN_FOLDER] = {"name": "drawbar-token", "projected": {"sources": [token]}}

    workers = job.spec.workers
    resources: Json = {"requests": {}, "limits": {}} | workers.resources.to_json()
    if workers.gpus_per_worker:
        resources["limits"] |= {names.GPU_RESOURCE: workers.gpus_per_worker}
    container = {
        "name": names.CONTAINER,
        "env": merge(literal_env(_environment(job, settings)), [v.to_json() for v in job.spec.env], "env"),
        "resources": resources,
        "volumeMounts": [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    if job.spec.image:
        container["image"] = job.spec.image
    gpu_taint = {"key": names.GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}
    spec = {
        "containers": [container],
        "volumes": list(volumes.values()),
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": math.ceil(parse_duration(job.spec.recovery.grace_period))
        + _EXIT_SECONDS,
        "tolerations": [gpu_taint] if workers.gpus_per_worker else [],
        "imagePullSecrets": [],
        "affinity": {},
        "schedulingGates": [],
    }
    return {"metadata": {"labels": {}, "annotations": {}}, "spec": spec}


def _environment(job: TrainingJob, settings: PodSettings) -> dict[str, str]:
    gpus = job.spec.workers.gpus_per_worker
    values = {names.GPUS_ENV: str(gpus), "PYTHONUNBUFFERED": "1"}
    limits = job.spec.workers.resources.limits or {}
    # A MIG slice or a shared GPU has a name of its own.
    if not gpus and not any(name.startswith("nvidia.com/") for name in limits):
        # CUDA images ask for every GPU of the node unless told otherwise.
        values["NVIDIA_VISIBLE_DEVICES"] = "void"
    if settings.simulated_gpus:
        # A test cluster's nodes share a few cores, where threads that spin for each other crawl.
        values |= {names.SIMULATED_GPUS_ENV: "1", "OMP_NUM_THREADS": "1"}
    if job.folder:
        values[names.CHECKPOINT_DIR_ENV] = f"{names.VOLUME_ROOT}/{job.folder}"
    if job.spec.launch == "PerRank":
        values[names.OPERATOR_ENV] = settings.operator_address
        values[names.OPERATOR_CA_ENV] = settings.operator_ca
        values[names.TOKEN_FILE_ENV] = f"{_TOKEN_FOLDER}/token"
    elif orders := checkpointing(job, names.VOLUME_ROOT):
        values[names.CHECKPOINTING_ENV] = wire.encode(orders).decode().strip()
    return values


def _refuse_reserved(job: TrainingJob, pod: Json) -> None:
    spec, container = pod["spec"], pod["spec"]["containers"][0]
    trainer = f"containers[{names.CONTAINER}]"
    problems = [f"{key}: {why}" for key, why in _RESERVED_IN_POD.items() if key in spec]
    problems += [f"{trainer}.{key}: {why}" for key, why in _RESERVED_IN_CONTAINER.items() if key in container]
    if spec["restartPolicy"] != "Never":
        problems.append("restartPolicy: Drawbar does the restarting; see spec.recovery")
    gpus = container["resources"]["limits"].get(names.GPU_RESOURCE, 0)
    if str(gpus) != str(job.spec.workers.gpus_per_worker):
        problems.append(f"{trainer}.resources: ask for GPUs with spec.workers.gpusPerWorker")
    # The metadata is rebuilt, so no dry run would find these.
    if unknown := pod["metadata"].keys() - {"labels", "annotations", "name", "namespace"}:
        raise BadTemplate(f"podTemplate.metadata.{min(unknown)} is not taken: set labels or annotations")
    if problems:
        raise BadTemplate("; ".join(f"podTemplate.spec.{problem}" for problem in problems))


def _use_default_image(spec: Json, container: Json, settings: PodSettings) -> None:
    container["image"] = settings.trainer_image
    if settings.image_pull_policy:
        container.setdefault("imagePullPolicy", settings.image_pull_policy)
    secrets = [{"name": name} for name in settings.image_pull_secrets]
    spec["imagePullSecrets"] = merge(secrets, spec["imagePullSecrets"])
    _restrict(spec, container)


def _restrict(spec: Json, container: Json) -> None:
    """Meets the restricted Pod Security level, unless the user has views of their own."""
    if "securityContext" in spec or "securityContext" in container:
        return
    spec["securityContext"] = {"fsGroup": _IMAGE_GROUP, "fsGroupChangePolicy": "OnRootMismatch"}
    container["securityContext"] = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
