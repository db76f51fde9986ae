"""Reads a worker's pod into what the lifecycle needs to know of it."""

from dataclasses import dataclass
from typing import Any

from drawbar_api import names
from drawbar_api.units import parse_time
from drawbar_operator.lifecycle import Exit, Pod, Problem
from drawbar_operator.pods.binding import is_gated, pinned_node
from drawbar_operator.pods.ownership import owning_job

Json = dict[str, Any]

_ROUTINE_WAITS = ("ContainerCreating", "PodInitializing")
_DISRUPTIONS = {
    "EvictionByEvictionAPI": "Evicted",
    "TerminationByKubelet": "Evicted",
    "PreemptionByScheduler": "Preempted",
    "DeletionByPodGC": "NodeLost",
    "DeletionByTaintManager": "NodeTainted",
}


@dataclass(frozen=True)
class OwnedPod:
    uid: str
    job_uid: str
    job_name: str
    namespace: str
    image: str
    pod: Pod


def read_owned_pod(raw: Json) -> OwnedPod | None:
    """None for a pod that is not a TrainingJob's."""
    metadata = raw["metadata"]
    label = metadata.get("labels", {}).get(names.WORKER_LABEL, "")
    owner = owning_job(metadata)
    if owner is None:
        return None
    spec, status = raw["spec"], raw.get("status", {})
    conditions = {condition["type"]: condition for condition in status.get("conditions", [])}
    trainer: Json = next((c for c in status.get("containerStatuses", []) if c["name"] == names.CONTAINER), {})
    state = trainer.get("state", {})
    ran = state.get("terminated", {}).get("startedAt") and state["terminated"].get("reason") != "StartError"
    pod = Pod(
        id=metadata["uid"].replace("-", "")[:12],
        name=metadata["name"],
        index=int(label) if label.isdecimal() else None,
        node=spec.get("nodeName") or pinned_node(raw) or "",
        revision=metadata.get("annotations", {}).get(names.REVISION_ANNOTATION, ""),
        created=parse_time(metadata["creationTimestamp"]),
        ip=status.get("podIP", ""),
        gated=is_gated(raw),
        bound="nodeName" in spec,
        started=bool("running" in state or ran),
        waiting=_waiting(raw, conditions),
        exit=_exit(status, state),
        finished=status.get("phase") in ("Succeeded", "Failed"),
        deleting="deletionTimestamp" in metadata,
        disruption=_disruption(conditions.get("DisruptionTarget", {})),
    )
    image = next((c["image"] for c in spec["containers"] if c["name"] == names.CONTAINER), "")
    return OwnedPod(metadata["uid"], owner["uid"], owner["name"], metadata["namespace"], image, pod)


def _waiting(raw: Json, conditions: Json) -> Problem | None:
    scheduled, status = conditions.get("PodScheduled", {}), raw.get("status", {})
    if scheduled.get("reason") == "Unschedulable" and "nodeName" not in raw["spec"]:
        return Problem("Unschedulable", scheduled.get("message", ""))
    for container in [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]:
        waiting = container.get("state", {}).get("waiting", {})
        if (reason := waiting.get("reason")) and reason not in _ROUTINE_WAITS:
            # The kubelet alternates between these two for as long as the pull fails.
            reason = "ErrImagePull" if reason == "ImagePullBackOff" else reason
            return Problem(reason, waiting.get("message", ""))
    return None


def _exit(status: Json, state: Json) -> Exit | None:
    failed, reason = status.get("phase") == "Failed", status.get("reason", "")
    if failed and reason:
        # The kubelet ended it, or never let it in.
        message = status.get("message", "")
        # An evicted container often shows no start time, though it ran.
        ran = reason == "Evicted" or state.get("terminated", {}).get("startedAt")
        return Exit(None, reason, message, rejected=message.startswith("Pod was rejected") or not ran)
    ends = [state.get("terminated")]
    if failed:
        ends += [c.get("state", {}).get("terminated") for c in status.get("initContainerStatuses", [])]
        ends.sort(key=lambda end: not (end and end["exitCode"] and end.get("startedAt")))
    if end := next(filter(None, ends), None):
        time = parse_time(end["finishedAt"]) if end.get("finishedAt") else 0
        return Exit(end["exitCode"], end.get("reason", ""), end.get("message", ""), time)
    return Exit(None, "PodFailed", status.get("message", "")) if failed else None


def _disruption(condition: Json) -> Problem | None:
    if condition.get("status") != "True":
        return None
    return Problem(_DISRUPTIONS.get(condition.get("reason", ""), "Evicted"), condition.get("message", ""))
