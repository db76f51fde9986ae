"""What the lifecycle is told of a pod, for each status that Kubernetes gives one."""

from drawbar_api.names import WORKER_LABEL
from drawbar_api.units import parse_time
from drawbar_operator.kube.pod_view import read_owned_pod
from drawbar_operator.lifecycle import Exit, Problem
from tests.api.jobs import UID
from tests.operator.objects import TIME, pod
from tests.tables import table

BOUND = {"nodeName": "n0", "schedulingGates": None}
ENDED = parse_time(TIME)
NOT_FOUND = {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown", "startedAt": None}}


def containers(kind="containerStatuses", **states):
    return {kind: [{"name": name, "state": state} for name, state in states.items()]}


def waiting(reason):
    return {"waiting": {"reason": reason, "message": "why"}}


def ended(code, reason):
    return {"terminated": {"exitCode": code, "reason": reason, "startedAt": TIME, "finishedAt": TIME}}


def failed(reason=None, message=None, **states):
    return {"phase": "Failed", "reason": reason, "message": message, **containers(**states)}


def condition(kind, status, reason):
    return {"conditions": [{"type": kind, "status": status, "reason": reason, "message": "why"}]}


def test_a_new_pod_is_known_by_its_job_index_and_the_node_that_it_is_pinned_to():
    owned = read_owned_pod(pod())
    view = owned.pod

    assert (owned.job_uid, view.index, view.node) == (UID, 1, "n0")
    assert (view.gated, view.bound, view.started, view.leaving) == (True, False, False, False)
    assert read_owned_pod(pod(metadata={"labels": {WORKER_LABEL: "spare"}})).pod.index is None


def test_labels_alone_or_a_namesake_kind_do_not_make_a_pod_a_jobs():
    namesake = {"kind": "TrainingJob", "apiVersion": "other.io/v1", "name": "job", "uid": UID}

    assert read_owned_pod(pod(metadata={"ownerReferences": None})) is None
    assert read_owned_pod(pod(metadata={"ownerReferences": [namesake]})) is None


def test_the_schedulers_refusal_counts_until_the_pod_is_bound():
    refused = condition("PodScheduled", "False", "Unschedulable")

    assert read_owned_pod(pod(status=refused)).pod.waiting == Problem("Unschedulable", "why")
    assert read_owned_pod(pod(status=refused, spec=BOUND)).pod.waiting is None


@table(
    "status, expected",
    {
        "is being created": (containers(trainer=waiting("ContainerCreating")), {}),
        "runs": (containers(trainer={"running": {}}), {"started": True}),
        "runs only its sidecar so far": (containers(sidecar={"running": {}}), {}),
        "cannot pull, and backs off": (
            containers(trainer=waiting("ImagePullBackOff")),
            {"waiting": Problem("ErrImagePull", "why")},
        ),
        "lacks a Secret for an init container": (
            containers("initContainerStatuses", setup=waiting("CreateContainerConfigError")),
            {"waiting": Problem("CreateContainerConfigError", "why")},
        ),
        "has ended while its sidecar runs on": (
            containers(sidecar={"running": {}}, trainer=ended(0, "Completed")),
            {"started": True, "exit": Exit(0, "Completed", time=ENDED)},
        ),
        "ran out of memory": (
            failed(trainer=ended(137, "OOMKilled")),
            {"started": True, "exit": Exit(137, "OOMKilled", time=ENDED)},
        ),
        "has no such program": (
            failed(trainer=ended(128, "StartError")),
            {"exit": Exit(128, "StartError", time=ENDED)},
        ),
        "failed in an init container": (
            failed(trainer=NOT_FOUND)
            | containers("initContainerStatuses", first=ended(0, "Completed"), second=ended(3, "Error")),
            {"exit": Exit(3, "Error", time=ENDED)},
        ),
        "was not let in": (
            failed("UnexpectedAdmissionError", "Pod was rejected: no devices", trainer=NOT_FOUND),
            {"exit": Exit(None, "UnexpectedAdmissionError", "Pod was rejected: no devices", rejected=True)},
        ),
        "was not let in under disk pressure": (
            failed("Evicted", "Pod was rejected: DiskPressure"),
            {"exit": Exit(None, "Evicted", "Pod was rejected: DiskPressure", rejected=True)},
        ),
        "filled its own disk, which is not its node's fault": (
            failed("Evicted", "exceeded its limit", trainer=NOT_FOUND),
            {"exit": Exit(None, "Evicted", "exceeded its limit")},
        ),
        "failed with no word on why": (failed(), {"exit": Exit(None, "PodFailed")}),
        "is being drained": (
            condition("DisruptionTarget", "True", "EvictionByEvictionAPI"),
            {"disruption": Problem("Evicted", "why")},
        ),
        "is preempted by the scheduler": (
            condition("DisruptionTarget", "True", "PreemptionByScheduler"),
            {"disruption": Problem("Preempted", "why")},
        ),
        "was to be disrupted, but is no longer": (condition("DisruptionTarget", "False", "Whatever"), {}),
    },
)
def test_a_pod_that(status, expected):
    view = read_owned_pod(pod(spec=BOUND, status=status)).pod

    facts = {name: getattr(view, name) for name in ("started", "waiting", "exit", "disruption")}
    assert {name: value for name, value in facts.items() if value} == expected
    assert view.finished == (status.get("phase") == "Failed")
