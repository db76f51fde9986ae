"""The chart's RBAC and admission policy for the probe, in a real API server, with a real pod's token."""

import shutil
import ssl

import pytest

from drawbar.probe.machine import Gpu, Machine, labels
from drawbar.probe.publish import publish
from e2e.cluster.api import Api, ApiError
from e2e.cluster.apiserver import bare_api_server
from e2e.cluster.paths import CHART
from e2e.cluster.shell import run, wait_for
from e2e.cluster.tools import client_programs

CORE = "/api/v1/namespaces/default"
FOUND = labels(Machine({0: Gpu("NVIDIA L4", "", 24 << 30, 0, 4, 16, 16)}), gds=False)


@pytest.fixture(scope="module")
def server():
    chart = run(
        *(client_programs() / "helm", "template", "drawbar", CHART, "--namespace", "default"),
        *("--set", "probe.enabled=true", "--set", "probe.gdsHostPath=/mnt/nvme"),
        *("--show-only", "templates/probe.yaml", "--show-only", "templates/probe-access.yaml"),
    )
    with bare_api_server() as server:
        kubectl = [client_programs() / "kubectl", "--kubeconfig", server.kubeconfig]
        run(*kubectl, "--cache-dir", server.kubeconfig.parent, "create", "-f", "-", input=chart.stdout)
        for name in ("own", "other"):
            metadata = {"name": name, "labels": {"drawbar.dev/rack": "a"}}
            server.api.request("POST", "/api/v1/nodes", {"metadata": metadata})
        spec = server.api.get("/apis/apps/v1/namespaces/default/daemonsets/drawbar-probe")["spec"][
            "template"
        ]["spec"]
        server.api.request(
            "POST", f"{CORE}/pods", {"metadata": {"name": "p"}, "spec": spec | {"nodeName": "own"}}
        )
        wait_for("the policy", lambda: "only the node" in refusal(server, token(server), "other", {}))
        yield server


def token(server, bound=True):
    spec = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": "p"}} if bound else {}
    path = f"{CORE}/serviceaccounts/drawbar-probe/token"
    return server.api.request("POST", path, {"spec": spec})["status"]["token"]


def refusal(server, token, node, patch):
    probe = Api(server.url, ssl.create_default_context(cafile=server.ca_file), token)
    try:
        probe.request("PATCH", f"/api/v1/nodes/{node}", patch)
    except ApiError as error:
        return error.body
    return ""


def test_the_probe_sets_and_removes_its_labels_on_its_own_node_only(server, tmp_path):
    (tmp_path / "token").write_text(token(server))
    shutil.copy(server.ca_file, tmp_path / "ca.crt")

    publish(server.url, tmp_path, "own", FOUND)
    assert server.api.get("/api/v1/nodes/own")["metadata"]["labels"] == FOUND | {"drawbar.dev/rack": "a"}
    publish(server.url, tmp_path, "own", dict.fromkeys(FOUND))
    assert server.api.get("/api/v1/nodes/own")["metadata"]["labels"] == {"drawbar.dev/rack": "a"}
    with pytest.raises(OSError, match=r"403 .*only the node that it runs on"):
        publish(server.url, tmp_path, "other", FOUND)


@pytest.mark.parametrize(
    "patch",
    [
        {"metadata": {"labels": {"team": "red"}}},
        {"metadata": {"labels": {"drawbar.dev/rack": "b"}}},
        {"metadata": {"labels": {"drawbar.dev/rack": None}}},
        {"metadata": {"annotations": {"note": "x"}}},
        {"metadata": {"finalizers": ["example.com/keep"]}},
        {"metadata": {"ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": "x", "uid": "1"}]}},
        {"spec": {"unschedulable": True}},
    ],
    ids=["add a label", "change one", "remove one", "annotate", "finalizer", "owner", "cordon"],
)
def test_it_can_change_nothing_else(server, patch):
    assert "only its own labels" in refusal(server, token(server), "own", patch)


def test_a_token_of_no_node_can_change_none(server):
    assert "only the node" in refusal(
        server, token(server, bound=False), "own", {"metadata": {"labels": FOUND}}
    )
