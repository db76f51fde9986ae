"""The pods that a job is rendered into."""

import copy
import re

import pytest

from drawbar_api import names, wire
from drawbar_operator.lifecycle import new_pods
from drawbar_operator.placement import Grant, Slot
from drawbar_operator.pods import BadTemplate, PodSettings, pinned_node, worker_template
from drawbar_operator.pods.worker import Gang, compute_domain, headless_service, worker_pod
from tests.api.jobs import CLAIM, UID, job
from tests.tables import table

SETTINGS = PodSettings("default:1", "Never", ("chart-secret",), "operator:8443", "PEM")
GANG = Gang("abcdef", workers=4, attempt=3)
DNS_LABEL = "[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"


def render(made=None, index=2, gang=GANG, gds=False, **spec):
    made = made or job(**spec)
    return worker_pod(made, worker_template(made, SETTINGS), gang, "pod", index, "node7", gds)


def trainer(pod):
    return pod["spec"]["containers"][0]


def environment(pod):
    """As the kubelet expands it: `$$` is a dollar, and `$(NAME)` an earlier variable."""
    values = {}
    for entry in trainer(pod)["env"]:
        expand = lambda match: "$" if match[0] == "$$" else values.get(match[1], match[0])  # noqa: E731
        values[entry["name"]] = re.sub(r"\$\$|\$\((\w+)\)", expand, entry.get("value", ""))
    return values


def mounted(pod, path):
    (name,) = [mount["name"] for mount in trainer(pod)["volumeMounts"] if mount["mountPath"] == path]
    (volume,) = [volume for volume in pod["spec"]["volumes"] if volume["name"] == name]
    return volume


def in_trainer(**fields):
    return {"spec": {"containers": [{"name": "trainer", **fields}]}}


def test_a_worker_is_labelled_owned_pinned_and_gated():
    pod = render()

    assert pod["metadata"]["labels"] == {names.JOB_LABEL: "job", names.WORKER_LABEL: "2"}
    assert render(index=None)["metadata"]["labels"][names.WORKER_LABEL] == "spare"
    assert [owner["uid"] for owner in pod["metadata"]["ownerReferences"]] == [UID]
    assert (pinned_node(pod), pod["spec"]["schedulingGates"]) == ("node7", [{"name": names.SCHEDULING_GATE}])


def test_a_worker_holds_no_token_but_one_for_the_operator():
    pod = render()

    folder, _, file = environment(pod)[names.TOKEN_FILE_ENV].rpartition("/")
    token = {"serviceAccountToken": {"audience": names.TOKEN_AUDIENCE, "path": file}}
    assert mounted(pod, folder)["projected"]["sources"] == [token]
    assert pod["spec"]["automountServiceAccountToken"] is False


def test_shared_memory_is_not_the_containers_64_mib():
    """NVIDIA/nccl 525."""
    assert mounted(render(), "/dev/shm")["emptyDir"] == {"medium": "Memory"}


def test_the_volumes_root_is_mounted_and_the_jobs_folder_named():
    pod = render(checkpoint=CLAIM)

    assert mounted(pod, "/checkpoints")["persistentVolumeClaim"] == CLAIM
    assert environment(pod)["DRAWBAR_CHECKPOINT_DIR"] == "/checkpoints/default/job"


def test_neither_the_kubelet_nor_torchrun_kills_a_save_within_the_grace():
    """pytorch/pytorch 119856."""
    pod = render(launch="PerPod", recovery={"gracePeriod": "10m"})

    assert pod["spec"]["terminationGracePeriodSeconds"] > 600
    assert environment(pod)["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] == "600"


def test_gpus_are_asked_for_beside_the_other_resources_and_hidden_from_a_job_without_any():
    pod = render(workers={"gpusPerWorker": 8, "resources": {"limits": {"rdma/ib": 1}}})

    assert trainer(pod)["resources"]["limits"] == {"rdma/ib": 1, "nvidia.com/gpu": 8}
    assert [toleration["key"] for toleration in pod["spec"]["tolerations"]] == ["nvidia.com/gpu"]
    assert "NVIDIA_VISIBLE_DEVICES" not in environment(pod)
    assert environment(render())["NVIDIA_VISIBLE_DEVICES"] == "void"
    sliced = render(workers={"resources": {"limits": {"nvidia.com/mig-1g.10gb": 1}}})
    assert "NVIDIA_VISIBLE_DEVICES" not in environment(sliced)


@pytest.mark.parametrize(
    "node_has_it, need, on", [(1, "Preferred", 1), (0, "Preferred", 0), (1, "Ignored", 0)]
)
def test_gds_is_switched_on_where_it_is_wanted_and_there(node_has_it, need, on):
    pod = render(gds=node_has_it, workers={"gpusPerWorker": 1}, placement={"gds": need})

    assert ("NVIDIA_GDS" in environment(pod)) == on


def test_without_agents_the_command_is_the_containers_and_it_is_told_of_its_peers():
    made = job(launch="PerPod", command=["torchrun", "train.py"], workers={"gpusPerWorker": 8})
    pod, leader, service = render(made), render(made, index=0)["spec"], headless_service(made)

    assert trainer(pod)["command"] == ["torchrun", "train.py"]
    assert {name: value for name, value in environment(pod).items() if name.startswith("PET_")} == {
        "PET_NNODES": "4",
        "PET_NODE_RANK": "2",
        "PET_NPROC_PER_NODE": "8",
        "PET_MASTER_ADDR": f"{leader['hostname']}.{service['metadata']['name']}",
        "PET_MASTER_PORT": "29500",
    }
    assert leader["subdomain"] == service["metadata"]["name"]
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert environment(pod)[names.ATTEMPT_ENV] == "3" and names.OPERATOR_ENV not in environment(pod)
    assert render(made, 0, Gang("123456", 4, 4))["spec"]["hostname"] != leader["hostname"]


@pytest.mark.parametrize("name", ["n" * 63, "7b.v1", "n" * 43 + ".v1", "n" * 42 + "--x"])
def test_any_name_that_suits_a_job_suits_its_pods_and_its_service(name):
    """kubeflow/trainer 1745."""
    made = job(name, launch="PerPod")
    pods = new_pods(made, Grant((Slot("node"),) * 4096, (Slot("node"),) * 256), GANG.serial)

    assert len({pod.name for pod in pods}) == 4096 + 256
    for pod in (pods[4095], pods[-1]):
        assert len(pod.name) <= 63 and re.fullmatch(rf"{DNS_LABEL}(\.{DNS_LABEL})*", pod.name)
    assert re.fullmatch(DNS_LABEL, render(made, index=4095)["spec"]["hostname"])
    assert re.fullmatch(f"(?=[a-z]){DNS_LABEL}", headless_service(made)["metadata"]["name"])


def test_a_folders_name_stays_text():
    folder = "$(PYTHONUNBUFFERED)/$$ '\"\n"

    values = environment(render(launch="PerPod", checkpoint=CLAIM | {"subPath": folder}))

    assert values[names.CHECKPOINT_DIR_ENV] == f"/checkpoints/{folder}"
    assert wire.decode(wire.Checkpointing, values[names.CHECKPOINTING_ENV]).folder == folder


def test_an_agents_command_never_passes_through_the_kubelets_expansion():
    assert "$(HOME)" not in str(render(command=["echo", "$(HOME)"]))


def test_the_users_variables_win_and_can_refer_to_drawbars_as_in_a_container():
    env = [{"name": "PYTHONUNBUFFERED", "value": "0"}, {"name": "LOG", "value": "$(PET_NODE_RANK).log"}]
    pod = render(launch="PerPod", env=env)

    assert environment(pod).items() >= {"PYTHONUNBUFFERED": "0", "LOG": "2.log"}.items()
    assert len(trainer(pod)["env"]) == len(environment(pod))


def test_the_pod_template_is_merged_with_lists_by_name():
    secret = {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}
    mounts = [{"name": "mine", "mountPath": "/dev/shm"}, {"name": "mine", "mountPath": "/data"}]
    ours = {"name": "trainer", "env": [secret], "volumeMounts": mounts, "resources": {"limits": {"cpu": 2}}}
    template = {
        "metadata": {"labels": {"team": "a", names.JOB_LABEL: "other"}, "namespace": "kube-system"},
        "spec": {
            "containers": [{"name": "sidecar", "image": "logs"}, ours],
            "volumes": [{"name": "mine", "emptyDir": {}}, {"name": "drawbar-checkpoints", "nfs": {}}],
            "tolerations": [{"key": "spot"}],
        },
    }
    env = [{"name": "TOKEN", "value": "plain"}]
    made = job(podTemplate=template, env=env, checkpoint=CLAIM, workers={"gpusPerWorker": 1})

    pod = render(made)

    assert [container["name"] for container in pod["spec"]["containers"]] == ["trainer", "sidecar"]
    assert trainer(pod)["resources"]["limits"] == {"cpu": 2, "nvidia.com/gpu": 1}
    assert [entry for entry in trainer(pod)["env"] if entry["name"] == "TOKEN"] == [secret]
    assert mounted(pod, "/dev/shm") == mounted(pod, "/data") == {"name": "mine", "emptyDir": {}}
    assert mounted(pod, "/checkpoints") == {"name": "drawbar-checkpoints", "nfs": {}}
    assert [toleration["key"] for toleration in pod["spec"]["tolerations"]] == ["nvidia.com/gpu", "spot"]
    assert pod["metadata"]["labels"] == {"team": "a", names.JOB_LABEL: "job", names.WORKER_LABEL: "2"}
    assert pod["metadata"]["namespace"] == "default"


def test_each_alternative_of_the_users_affinity_is_pinned():
    terms = [{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in "ab"]
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    affinity = {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}, "podAffinity": {}}

    pinned = render(podTemplate={"spec": {"affinity": affinity}})["spec"]["affinity"]

    pin = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node7"]}]}
    assert pinned == affinity | {
        "nodeAffinity": {required: {"nodeSelectorTerms": [term | pin for term in terms]}}
    }


def test_rendering_one_worker_changes_neither_the_job_nor_the_next_worker():
    made = job(launch="PerPod", podTemplate=in_trainer(workingDir="/"), workers={"gpusPerWorker": 1})
    before, template = made.to_json(), worker_template(made, SETTINGS)
    untouched = copy.deepcopy(template)

    worker_pod(made, template, Gang("abcdef", 2, 1, spans_nvlink_domain=True), "pod", 0, "node", gds=True)

    assert (made.to_json(), template) == (before, untouched)


@table(
    "template, named",
    {
        "a container with no spec around it": ({"containers": []}, "podTemplate.containers"),
        "a misspelt part of the metadata": ({"metadata": {"lables": {}}}, "podTemplate.metadata.lables"),
        "text for a list": (
            {"spec": {"containers": "trainer"}},
            "podTemplate.spec.containers must be a list",
        ),
        "text in a list": ({"spec": {"volumes": ["data"]}}, "podTemplate.spec.volumes[0] must be a mapping"),
        "a list for a mapping": (in_trainer(resources=[]), "containers[0].resources must be a mapping"),
        "a node of its own choosing": ({"spec": {"nodeName": "n"}}, "podTemplate.spec.nodeName"),
        "restarts by the kubelet": ({"spec": {"restartPolicy": "Always"}}, "podTemplate.spec.restartPolicy"),
        "a priority beside the job's": ({"spec": {"priorityClassName": "x"}}, "use spec.priorityClassName"),
        "arguments": (in_trainer(args=["x"]), "use spec.command"),
        "GPUs": (in_trainer(resources={"limits": {"nvidia.com/gpu": 1}}), "gpusPerWorker"),
    },
)
def test_a_template_is_refused_by_the_fields_name_for(template, named):
    with pytest.raises(BadTemplate, match=re.escape(named)):
        render(podTemplate=template)


def test_the_default_image_meets_the_restricted_level_and_is_pulled_as_the_chart_says():
    pod = render(podTemplate={"spec": {"imagePullSecrets": [{"name": "mine"}]}})

    assert (trainer(pod)["image"], trainer(pod)["imagePullPolicy"]) == ("default:1", "Never")
    assert pod["spec"]["imagePullSecrets"] == [{"name": "chart-secret"}, {"name": "mine"}]
    assert trainer(pod)["securityContext"] == {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    assert "securityContext" not in trainer(
        render(podTemplate={"spec": {"securityContext": {"runAsUser": 0}}})
    )


@table(
    "spec",
    {
        "in the spec": {"image": "mine"},
        "in the pod template": {"podTemplate": in_trainer(image="mine")},
        # A replacement pod's default is the image of the pods that it joins.
        "in the pod template, and the same as the default": {"podTemplate": in_trainer(image="default:1")},
    },
)
def test_the_users_own_image_may_run_as_root_and_is_pulled_as_usual(spec):
    pod = render(**spec)

    assert not {"securityContext", "imagePullPolicy"} & trainer(pod).keys()
    assert not pod["spec"]["imagePullSecrets"]


def test_a_gang_across_an_nvlink_domain_claims_the_channel_of_its_compute_domain():
    own = {"name": "nic", "resourceClaimTemplateName": "nic"}
    made = job(
        podTemplate={"spec": {"resourceClaims": [own]}}, workers={"resources": {"claims": [{"name": "nic"}]}}
    )

    pod = render(made, gang=Gang("abcdef", 2, 1, spans_nvlink_domain=True))

    kept, added = pod["spec"]["resourceClaims"]
    channel = compute_domain(made)["spec"]["channel"]["resourceClaimTemplate"]["name"]
    assert (kept, added["resourceClaimTemplateName"]) == (own, channel)
    assert trainer(pod)["resources"]["claims"] == [{"name": "nic"}, {"name": added["name"]}]
    assert "resourceClaims" not in render()["spec"]
