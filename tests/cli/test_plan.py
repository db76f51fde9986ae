import json

import pytest
import yaml
from click.testing import CliRunner

from drawbar_cli import kube
from drawbar_cli.app import app
from e2e.cluster.apiserver import bare_api_server
from tests.placement.builders import GPU, raw_job, raw_node

#  zone z: rack a has a0 a1 a2, rack b has b0 b1
NODES = [
    raw_node(name, zone="z", rack=name[0], nvlink=8, gds=True, product="h100")
    for name in ("a0", "a1", "a2", "b0", "b1")
]
CLAIM = {
    "apiVersion": "v1",
    "kind": "PersistentVolumeClaim",
    "metadata": {"name": "c"},
    "spec": {
        "accessModes": ["ReadWriteMany"],
        "volumeName": "v",
        "resources": {"requests": {"storage": "1Gi"}},
    },
}
IN_RACK_A = {"matchExpressions": [{"key": "drawbar.dev/rack", "operator": "In", "values": ["a"]}]}
VOLUME = {
    "apiVersion": "v1",
    "kind": "PersistentVolume",
    "metadata": {"name": "v"},
    "spec": {
        "accessModes": ["ReadWriteMany"],
        "capacity": {"storage": "1Gi"},
        "local": {"path": "/mnt"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [IN_RACK_A]}},
    },
}


def pod_on(node, gpus=8, **metadata):
    container = {"name": "c", "image": "i", "resources": {"limits": {GPU: gpus}}}
    spec = {"nodeName": node, "containers": [container]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"on-{node}"} | metadata, "spec": spec}


def listing(*items):
    return {"apiVersion": "v1", "kind": "List", "items": list(items)}


def with_claim(job):
    return job | {"spec": job["spec"] | {"checkpoint": {"claimName": "c"}}}


@pytest.fixture
def plan(tmp_path):
    def run(job, *arguments, nodes=listing(*NODES), pods=None):  # noqa: B008
        words = ["plan", *map(str, arguments)]
        for option, content in [("", job), ("--nodes", nodes), ("--pods", pods)]:
            if content is not None:
                path = tmp_path / (option[2:] or "job")
                path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
                words += [option, str(path)] if option else [str(path)]
        environment = {"KUBECONFIG": str(tmp_path / "absent")}
        return CliRunner().invoke(app, words, env=environment, catch_exceptions=False)

    return run


def workers(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["workers"]


def test_json_names_each_workers_node(plan):
    assert json.loads(plan(raw_job(2), "-o", "json").stdout) == {
        "placed": True,
        "workers": ["b0", "b1"],
        "reason": "",
    }


def test_the_tree_shows_the_chosen_domains(plan):
    assert plan(raw_job(7, 4, workers={"spares": 1})).stdout.splitlines() == [
        "job: 7 workers and 1 of 1 spare in 1 zone, 2 racks, 4 nodes; NVLink: All; GDS: All",
        "└── zone z",
        "    ├── rack a",
        "    │   ├── a0: workers 0-1 (h100, NVLink x8, GDS)",
        "    │   ├── a1: workers 2-3 (h100, NVLink x8, GDS)",
        "    │   └── a2: workers 4-5 (h100, NVLink x8, GDS)",
        "    └── rack b",
        "        ├── b0: worker 6 (h100, NVLink x8, GDS)",
        "        └── b1: 1 spare (h100, NVLink x8, GDS)",
    ]


def test_a_job_that_does_not_fit_gets_counts_per_cause_and_status_1(plan):
    result = plan(raw_job(3, within="rack"), pods=listing(pod_on("a1", 1)))
    assert result.exit_code == 1
    assert result.stdout.splitlines() == [
        "job cannot be placed",
        "├── needs 3 workers of 8 GPUs in one rack",
        "├── the best has room for 2",
        "└── 1 node with too little free nvidia.com/gpu",
    ]


def test_a_running_job_is_not_in_its_own_way(plan):
    pods = listing(pod_on("b0", labels={"drawbar.dev/job": "job"}))
    assert workers(plan(raw_job(2), "-o", "json", pods=pods)) == ["b0", "b1"]
    assert workers(plan(raw_job(2), "-o", "json", "-n", "other", pods=pods)) == ["a0", "a1"]


def test_kueues_label_keeps_the_job_out(plan):
    job = raw_job() | {"metadata": {"name": "job", "labels": {"kueue.x-k8s.io/queue-name": "q"}}}
    result = plan(job, "-o", "json")
    assert result.exit_code == 1 and "Kueue" in json.loads(result.stdout)["reason"]


def test_one_file_may_hold_the_nodes_pods_and_volumes(plan):
    everything = listing(*NODES, pod_on("a0"), CLAIM, VOLUME)
    assert workers(plan(with_claim(raw_job(2)), "-o", "json", nodes=everything)) == ["a1", "a2"]


def test_a_cluster_may_have_no_pods_and_a_file_other_objects(plan):
    others = [{"apiVersion": "v1", "kind": "Service"}, {"apiVersion": "apps/v1", "kind": "Deployment"}]
    assert workers(plan(raw_job(2), "-o", "json", pods=listing())) == ["b0", "b1"]
    assert workers(plan(raw_job(2), "-o", "json", pods=listing(pod_on("b0"), *others))) == ["a0", "a1"]


def test_the_tree_is_drawn_where_output_must_be_ascii(tmp_path):
    path = tmp_path / "everything"
    path.write_text(json.dumps(listing(raw_job(), *NODES)))
    result = CliRunner(charset="ascii").invoke(app, ["plan", str(path), "--nodes", str(path)])
    assert result.exit_code == 0 and "`-- b0: worker 0 (h100, NVLink x8, GDS)" in result.stdout


def test_a_level_can_have_other_labels(plan):
    result = plan(raw_job(5, within="rack"), "-o", "json", "--level", "rack=x,topology.kubernetes.io/zone")
    assert len(workers(result)) == 5


SAVED = {
    "YAML": yaml.safe_dump(listing(*NODES)).encode(),
    "documents with CRLF": yaml.safe_dump_all(NODES, line_break="\r\n").encode("utf-8-sig"),
    "PowerShell": json.dumps(listing(*NODES), indent=4).encode("utf-16"),
    "JSON lines, backwards": "\n".join(map(json.dumps, NODES[::-1])).encode(),
}


@pytest.mark.parametrize("nodes", SAVED.values(), ids=SAVED)
def test_nodes_give_the_same_plan_however_they_were_saved(plan, nodes):
    assert workers(plan(raw_job(4), "-o", "json", nodes=nodes)) == ["a0", "a1", "a2", "b0"]


BAD = {
    "a typo in the job": ({"job": raw_job(withn="rack")}, "spec.placement.withn: unknown field"),
    "a bad template": ({"job": raw_job(pod={"containers": 3})}, "podTemplate.spec.containers"),
    "a bad quantity": (
        {"nodes": raw_node("n", allocatable={"cpu": "x"})},
        "Node 'n': status.allocatable.cpu",
    ),
    "a label not quoted": ({"nodes": raw_node("n", labels={"gds": True})}, "metadata.labels.gds"),
    "no name": ({"nodes": {"kind": "Node", "metadata": {}}}, "metadata.name"),
    "a node twice": ({"nodes": listing(*NODES, NODES[0])}, "'a0' is listed twice"),
    "pods for nodes": ({"nodes": listing(pod_on("a0"))}, "no object of kind Node"),
    "a table for nodes": ({"nodes": b"NAME STATUS\na0 Ready\n"}, "must be a mapping"),
    "no nodes": ({"nodes": listing()}, "no object of kind Node"),
    "what a failed kubectl leaves": ({"pods": b""}, "pods: the file is empty"),
    "a misspelt kind": ({"nodes": listing(*NODES, raw_node("n") | {"kind": "node"})}, "v1 has no 'node'"),
    "a bad pod": ({"pods": pod_on("a0", "two")}, "spec.containers[0].resources.limits.nvidia.com/gpu"),
    "no cluster": ({"nodes": None}, "no kubeconfig at"),
}


@pytest.mark.parametrize(("files", "cause"), BAD.values(), ids=BAD)
def test_bad_input_gets_status_2_and_the_fields_name(plan, files, cause):
    result = plan(**{"job": raw_job()} | files)
    assert (result.exit_code, result.stdout) == (2, "") and cause in result.stderr


def test_names_from_a_file_reach_the_terminal_as_text(plan):
    assert "[red]\\x1b[2J" in plan(raw_job(), nodes=raw_node("[red]\x1b[2J")).stdout


def test_a_user_who_may_not_read_the_cluster_is_pointed_to_files(plan, monkeypatch):
    def forbid(*_, **__):
        raise kube.Refused(403, "nodes is forbidden")

    monkeypatch.setattr(kube.Kube, "list", forbid)
    result = plan(raw_job(), "-n", "default", nodes=None)
    assert result.exit_code == 2 and "nodes is forbidden" in result.stderr and "--nodes" in result.stderr


def test_live_it_reads_nodes_pods_and_the_volume_from_the_cluster(plan, monkeypatch):
    monkeypatch.setattr(kube, "_PAGE", 2)
    with bare_api_server() as server:

        def live(job, *arguments):
            return plan(job, "-o", "json", "--kubeconfig", server.kubeconfig, *arguments, nodes=None)

        for node in NODES:
            server.api.request("POST", "/api/v1/nodes", node)
        server.api.request("POST", "/api/v1/namespaces/default/pods", pod_on("a0"))
        assert workers(live(raw_job(4))) == ["a1", "a2", "b0", "b1"]
        assert "no PersistentVolumeClaim c in namespace default" in live(with_claim(raw_job())).stdout

        server.api.request("POST", "/api/v1/persistentvolumes", VOLUME)
        server.api.request("POST", "/api/v1/namespaces/default/persistentvolumeclaims", CLAIM)
        assert "2 nodes out of the volume's reach" in live(with_claim(raw_job(3))).stdout
        assert "nosuch" in live(raw_job(), "--context", "nosuch").stderr

        client = kube.Kube(str(server.kubeconfig), None, None)
        assert client.patch("/api/v1/nodes/b0", {"spec": {"unschedulable": True}})["spec"]["unschedulable"]
        assert list(client.lines("/readyz")) == ["ok"]
        assert "1 node cordoned" in live(raw_job(4)).stdout

        server.kubeconfig.write_text(server.kubeconfig.read_text().replace(server.token, "expired"))
        refused = live(raw_job())
        assert refused.exit_code == 2 and "Unauthorized" in refused.stderr


@pytest.fixture(scope="module")
def cluster():
    with bare_api_server() as server:
        for node in NODES:
            server.api.request("POST", "/api/v1/nodes", node)
        yield server


def naming(field, name):
    job = raw_job()
    job["spec"] |= {field: name} if field == "priorityClassName" else {"podTemplate": {"spec": {field: name}}}
    return job


@pytest.mark.parametrize(
    ("kind", "collection", "fields"),
    [
        ("PriorityClass", "/apis/scheduling.k8s.io/v1/priorityclasses", {"value": 1}),
        ("RuntimeClass", "/apis/node.k8s.io/v1/runtimeclasses", {"handler": "h"}),
        ("ServiceAccount", "/api/v1/namespaces/default/serviceaccounts", {}),
    ],
)
def test_what_the_pod_names_must_be_in_the_cluster_or_beside_the_job(plan, cluster, kind, collection, fields):
    def live(content):
        return plan(content, "-o", "json", "--kubeconfig", cluster.kubeconfig, nodes=None)

    job = naming(f"{kind[0].lower()}{kind[1:]}Name", "mine")
    named = {"kind": kind, "metadata": {"name": "mine", "namespace": "default"}} | fields
    refused = live(job)
    assert refused.exit_code == 1 and f"there is no {kind} mine" in refused.stdout
    assert workers(live(listing(named, job))) == workers(plan(job, "-o", "json")) == ["b0"]
    cluster.api.request("POST", collection, named)
    assert workers(live(job)) == ["b0"]


def test_a_user_who_may_not_read_priority_classes_still_gets_a_plan(plan, cluster, monkeypatch):
    def forbid(*_):
        raise kube.Refused(403, "priorityclasses is forbidden")

    monkeypatch.setattr(kube.Kube, "get", forbid)
    job = naming("priorityClassName", "unknown")
    assert workers(plan(job, "-o", "json", "--kubeconfig", cluster.kubeconfig, nodes=None)) == ["b0"]


@pytest.mark.parametrize(
    ("field", "name", "code"), [("serviceAccountName", "default", 0), ("serviceAccount", "absent", 1)]
)
def test_a_namespace_that_is_yet_to_be_made_has_only_the_default_account(plan, cluster, field, name, code):
    job = naming(field, name)
    job["metadata"]["namespace"] = "fresh"
    assert plan(job, "--kubeconfig", cluster.kubeconfig, nodes=None).exit_code == code
