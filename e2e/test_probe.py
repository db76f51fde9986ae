"""The probe's DaemonSet on a real node. The node has no GPU, so the truth is that it has no links."""

from e2e.cluster.cluster import NAMESPACE, RELEASE
from e2e.cluster.shell import wait_for

PROBED, OTHER = "node1", "node4"


def test_the_probe_replaces_false_labels_on_its_own_node(cluster):
    def told(node):
        labels = cluster.get(f"/api/v1/nodes/{node}")["metadata"]["labels"]
        return [labels[f"drawbar.dev/{key}"] for key in ("nvlink-size", "p2p", "gds", "rack")]

    def probes():
        query = "labelSelector=app.kubernetes.io/name=drawbar-probe"
        return cluster.get(f"/api/v1/namespaces/{NAMESPACE}/pods?{query}")["items"]

    assert told(PROBED) == ["4", "nvlink", "true", "a"]
    try:
        cluster.install(probe={"enabled": True, "nodeSelector": {"kubernetes.io/hostname": PROBED}})
        wait_for("the probe's labels", lambda: told(PROBED) == ["1", "none", "false", "a"])
        wait_for(
            "the probe to log the cause",
            lambda: (
                "no NVIDIA driver"
                in cluster.kubectl("logs", "-n", NAMESPACE, f"daemonset/{RELEASE}-probe", check=False).stdout
            ),
        )
        assert told(OTHER) == ["4", "nvlink", "true", "b"]
    finally:
        cluster.install()
        wait_for("the probe to leave", lambda: not probes())
        cluster.set_up_node(PROBED)
