"""Placement must not choose a node that kube-scheduler would refuse."""

import pytest

from drawbar_api.job import InvalidJob
from drawbar_operator.placement import read_node, read_pod
from drawbar_operator.pods.binding import pinned_and_gated
from tests.placement.builders import GPU, foreign, node, outcome, raw_node, request

OWNER = {"apiVersion": "drawbar.dev/v1alpha1", "kind": "TrainingJob", "uid": "u1"}


def cpu(amount, **fields):
    return {"resources": {"requests": {"cpu": amount}}} | fields


def pod(spec, phase="Running", **metadata):
    return {"metadata": {"name": "p", "namespace": "n"} | metadata, "spec": spec, "status": {"phase": phase}}


def taint(effect="NoSchedule"):
    return {"spec": {"taints": [{"key": "team", "value": "red", "effect": effect}]}}


def tolerating(**toleration):
    return {"pod": {"tolerations": [toleration]}}


def affinity(*terms):
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": list(terms)}}
    return {"pod": {"affinity": {"nodeAffinity": required}}}


def term(operator, *values, key="size", field="matchExpressions"):
    return {field: [{"key": key, "operator": operator, "values": list(values)}]}


def limits(amounts):
    return {"workers": {"resources": {"limits": amounts}}}


SIZE_5 = {"labels": {"size": "5"}}
UNSELECTED = "outside the node selector or affinity"
ZONAL = {"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term("In", "5")]}}}}
OLD_ZONAL = {"metadata": {"labels": {"topology.kubernetes.io/zone": "x__y"}}}

RULES = {
    "not ready": ({"conditions": {"Ready": "Unknown"}}, {}, "not ready"),
    "cordoned": ({"spec": {"unschedulable": True}}, {}, "cordoned"),
    "cordon tolerated": ({"spec": {"unschedulable": True}}, tolerating(operator="Exists"), None),
    "avoided": ({}, {"avoid": ["n"]}, "avoided after a failure"),
    "fault when true": ({"conditions": {"GpuMemWatch": "True"}}, {}, "with the GPU fault GpuMemWatch"),
    "no fault when false": ({"conditions": {"GpuMemWatch": "False"}}, {}, None),
    "fault when false": (
        {"conditions": {"AcceleratedHardwareReady": "False"}},
        {},
        "with the GPU fault AcceleratedHardwareReady",
    ),
    "taint": (taint(), {}, "with the taint team"),
    "soft taint": (taint("PreferNoSchedule"), {}, None),
    "taint tolerated": (taint(), tolerating(key="team", value="red"), None),
    "other value tolerated": (taint(), tolerating(key="team", value="blue"), "with the taint team"),
    "other effect tolerated": (
        taint("NoExecute"),
        tolerating(key="team", operator="Exists", effect="NoSchedule"),
        "with the taint team",
    ),
    "selector": (SIZE_5, {"pod": {"nodeSelector": {"size": "5"}}}, None),
    "selector missed": (SIZE_5, {"pod": {"nodeSelector": {"size": "5", "x": "y"}}}, UNSELECTED),
    "either term": (SIZE_5, affinity(term("In", "4"), term("Gt", "4")), None),
    "Lt": (SIZE_5, affinity(term("Lt", "5")), UNSELECTED),
    "Gt on a word": ({"labels": {"size": "big"}}, affinity(term("Gt", "4")), UNSELECTED),
    "NotIn with no label": ({}, affinity(term("NotIn", "5")), None),
    "Exists": ({}, affinity(term("Exists")), UNSELECTED),
    "DoesNotExist": (SIZE_5, affinity(term("DoesNotExist")), UNSELECTED),
    "empty term": ({}, affinity({}), UNSELECTED),
    "name": ({}, affinity(term("NotIn", "n", key="metadata.name", field="matchFields")), UNSELECTED),
    "volume in reach": (SIZE_5, {"volume": ZONAL}, None),
    "volume out of reach": ({}, {"volume": ZONAL}, "out of the volume's reach"),
    "volume's zone label": ({"zone": "y"}, {"volume": OLD_ZONAL}, None),
    "volume's other zone": ({"zone": "z"}, {"volume": OLD_ZONAL}, "out of the volume's reach"),
    "model": ({"product": "a100"}, {"gpuProducts": ["h100"]}, "with another GPU model"),
    "memory": ({"memory": 40960}, {"minGpuMemory": "40Gi"}, None),
    "too little memory": ({"memory": 40959}, {"minGpuMemory": "40Gi"}, "with too little GPU memory"),
    "unknown memory": ({}, {"minGpuMemory": "1Gi"}, "with no GPU memory label"),
    "GDS": ({"gds": False}, {"gds": "Required"}, "without GDS"),
    "RDMA": ({"allocatable": {"rdma/ib": "1k"}}, limits({"rdma/ib": 1}), None),
    "no RDMA": ({}, limits({"rdma/ib": 1}), "with too little rdma/ib for one worker"),
    "CPU": ({}, limits({"cpu": "64001m"}), "with too little cpu for one worker"),
}


@pytest.mark.parametrize(("of_node", "of_job", "cause"), RULES.values(), ids=RULES)
def test_a_node_is_used_or_counted_under_its_cause(of_node, of_job, cause):
    result = outcome([node("n", **of_node)], request(**of_job))
    if cause is None:
        assert result == ["n"]
    else:
        assert result.message.endswith(f"; 1 node {cause}")


def test_pod_slots_run_out():
    wait = outcome([node("n", allocatable={"pods": "1"})], request(1, 1), others=[foreign("n", 1)])
    assert wait.message.endswith("1 node with no free pod slot")


def test_a_host_port_allows_one_worker_a_node():
    spec = {"hostNetwork": True, "containers": [{"name": "trainer", "ports": [{"containerPort": 22}]}]}
    assert outcome([node("a"), node("b")], request(2, 1, pod=spec)) == ["a", "b"]


@pytest.mark.parametrize(
    ("asked", "offered", "expected"),
    [
        (["ReadWriteMany"], None, ["a", "b"]),
        (["ReadWriteOnce"], ["ReadWriteOnce", "ReadWriteMany"], ["a", "b"]),
        (["ReadWriteOnce"], None, "in one node (a volume is ReadWriteOnce); the best has room for 1"),
        (["ReadWriteOnce"], ["ReadWriteOnce", "ReadOnlyMany"], "a volume is ReadWriteOnce"),
    ],
)
def test_the_volumes_access_mode_limits_the_nodes(asked, offered, expected):
    claim, volume = ({"spec": {"accessModes": modes}} if modes else None for modes in (asked, offered))
    result = outcome([node("a"), node("b")], request(2, claim=claim, volume=volume))
    assert result == expected if isinstance(expected, list) else expected in result.message


def test_a_volume_for_one_pod_takes_one_worker():
    claim = {"spec": {"accessModes": ["ReadWriteOncePod"]}}
    assert outcome([node("a")], request(2, 1, claim=claim, workers={"min": 1})) == ["a"]
    assert "only one pod can mount" in outcome([node("a")], request(2, 1, claim=claim)).message


SIDECAR = cpu("1", restartPolicy="Always")
MILLICORES = {
    "containers add up": ({"containers": [cpu("1"), cpu("500m")]}, 1500),
    "a limit stands in": ({"containers": [{"resources": {"limits": {"cpu": 2}}}]}, 2000),
    "the largest init container": ({"containers": [cpu("1")], "initContainers": [cpu("3"), cpu("2")]}, 3000),
    "a sidecar stays": ({"containers": [cpu("1")], "initContainers": [SIDECAR]}, 2000),
    "init after a sidecar": ({"containers": [cpu("1")], "initContainers": [SIDECAR, cpu("3")]}, 4000),
    "init before a sidecar": ({"containers": [cpu("1")], "initContainers": [cpu("3"), SIDECAR]}, 3000),
    "overhead": ({"containers": [cpu("1")], "overhead": {"cpu": "250m"}}, 1250),
    "the pod's own request": ({"containers": [cpu("1")], **cpu("4")}, 4000),
}


@pytest.mark.parametrize(("spec", "millicores"), MILLICORES.values(), ids=MILLICORES)
def test_other_pods_requests_add_up_as_in_the_scheduler(spec, millicores):
    assert read_pod(pod(spec | {"nodeName": "n"})).resources == {"cpu": millicores, "pods": 1}


def test_a_pod_takes_room_from_when_drawbar_pins_it_until_it_has_finished():
    pinned = pinned_and_gated({"containers": [{"resources": {"limits": {GPU: 2}}}]}, "n")
    usage = read_pod(
        pod(pinned, "Pending", ownerReferences=[OWNER], deletionTimestamp="1970-01-01T00:01:00Z")
    )
    assert (usage.node, usage.job, usage.gone_by, usage.resources[GPU]) == ("n", "u1", 60, 2)
    assert read_pod(pod(pinned, "Pending")) is None
    assert read_pod(pod({"nodeName": "n"}, "Succeeded")) is None


def test_room_that_the_scheduler_has_cleared_for_another_pod_is_not_free():
    waiting = pod({"containers": [{"resources": {"limits": {GPU: 8}}}]}, "Pending")
    waiting["status"]["nominatedNodeName"] = "a"
    assert outcome([node("a"), node("b")], request(), others=[read_pod(waiting)]) == ["b"]


@pytest.mark.parametrize("raw", [{}, {"metadata": 3}, pod({"nodeName": "n", "containers": [cpu("lots")]})])
def test_a_pod_that_makes_no_sense_is_passed_over(raw):
    assert read_pod(raw) is None


@pytest.mark.parametrize("raw", [{}, {"metadata": []}, raw_node("n", allocatable={"cpu": "lots"})])
def test_a_node_that_makes_no_sense_is_not_ready(raw):
    assert "1 node not ready" in outcome([read_node(raw)], request()).message


def test_a_heartbeat_is_no_change():
    later = raw_node("n")
    later["status"]["conditions"][0]["lastHeartbeatTime"] = "2027-01-01T00:00:00Z"
    assert read_node(later) == node("n")


@pytest.mark.parametrize("spec", [{"nodeSelector": ["a"]}, {"initContainers": [cpu("lots", name="x")]}])
def test_a_malformed_template_is_named(spec):
    with pytest.raises(InvalidJob, match="podTemplate"):
        request(pod=spec)
