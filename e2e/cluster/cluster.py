"""A running cluster, as tests and benchmarks use it."""

import json
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Thread
from typing import Any

from e2e.cluster import paths
from e2e.cluster.api import Api
from e2e.cluster.provider import Provider
from e2e.cluster.shell import ClusterError, run, wait_for
from e2e.cluster.topology import CONTROL, CONTROL_ROLE, GPU_NODES, GPUS_PER_NODE

RELEASE = "drawbar"
NAMESPACE = "drawbar-system"
# One empty file per fault in force, so that a later process can undo what a crashed test left.
FAULTS = paths.STATE / "faults"


class Cluster:
    nodes = tuple(GPU_NODES)
    chart = paths.CHART
    kubeconfig = paths.KUBECONFIG
    volume = paths.VOLUME
    bin = paths.BIN

    def __init__(self, provider: Provider, operator_image: str, trainer_image: str) -> None:
        self.provider = provider
        self.operator_image = operator_image
        self.trainer_image = trainer_image
        self.api = Api.from_kubeconfig(self.kubeconfig)
        self.get = self.api.get
        self.request = self.api.request

    def environment(self) -> dict[str, str]:
        """The environment in which any Kubernetes client talks to this cluster."""
        return {
            **os.environ,
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(paths.STATE / "cache"),
            "PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}",
        }

    def kubectl(
        self, *args: object, input: str | None = None, check: bool = True, timeout: float = 300
    ) -> subprocess.CompletedProcess[str]:
        return run("kubectl", *args, input=input, check=check, timeout=timeout, env=self.environment())

    def helm(
        self, *args: object, input: str | None = None, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        return run("helm", *args, input=input, check=check, env=self.environment())

    def apply(self, *objects: dict[str, Any]) -> None:
        self.kubectl(
            "apply", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        )

    def values(self) -> dict[str, Any]:
        """The chart's values for this cluster."""
        return {
            "image": _image_values(self.operator_image),
            "trainerImage": _image_values(self.trainer_image),
            "simulatedGpus": True,
            "nodeSelector": {CONTROL_ROLE: ""},
            "tolerations": [{"key": CONTROL_ROLE, "operator": "Exists", "effect": "NoSchedule"}],
        }

    def install(self, **values: Any) -> None:
        """Installs or upgrades the chart with `values` on top of the cluster's own, and waits for it."""
        # Helm installs a chart's CRDs but never upgrades them.
        if self.get("/apis/drawbar.dev") is not None:
            self.kubectl("apply", "--server-side", "--force-conflicts", "-f", self.chart / "crds")
        own = paths.STATE / "values.json"
        own.write_text(json.dumps(self.values()))
        self.helm(
            *("upgrade", "--install", RELEASE, self.chart, "--namespace", NAMESPACE, "--create-namespace"),
            *("--reset-values", "--force-conflicts", "--values", own, "--values", "-"),
            input=json.dumps(values),
        )
        self.kubectl("rollout", "status", f"deployment/{RELEASE}", "--namespace", NAMESPACE, "--timeout=150s")

    def create_claim(self, namespace: str, name: str = "checkpoints") -> None:
        """A bound ReadWriteMany claim in an existing namespace. Every such claim shows `volume`."""
        size = {"storage": "100Gi"}
        shared = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        claims = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims"
        if self.get(f"{claims}/{name}") is None:
            # A new volume each time: one that has served a claim is not bound again.
            source = {"hostPath": {"path": paths.VOLUME_ON_NODES}, "capacity": size}
            body = {"metadata": {"generateName": f"{name}-"}, "spec": shared | source}
            body["spec"]["claimRef"] = {"namespace": namespace, "name": name}
            volume = self.request("POST", "/api/v1/persistentvolumes", body)["metadata"]["name"]
            wanted = {"volumeName": volume, "resources": {"requests": size}}
            self.request("POST", claims, {"metadata": {"name": name}, "spec": shared | wanted})
        wait_for(
            f"claim {name} to be bound", lambda: self.get(f"{claims}/{name}")["status"]["phase"] == "Bound"
        )

    @contextmanager
    def port_forward(self, target: str, port: int | str, namespace: str = "default") -> Iterator[int]:
        """Yields a port on 127.0.0.1 that leads to `port` of a pod, Service or Deployment."""
        command = ["kubectl", "port-forward", "--address=127.0.0.1", "-n", namespace, target, f":{port}"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=self.environment()
        ) as forwarder:
            try:
                if not (found := re.search(r"127\.0\.0\.1:(\d+)", forwarder.stdout.readline())):
                    raise ClusterError(f"cannot forward port {port} of {target}")
                # kubectl prints a line per connection, and would stop once the pipe was full.
                Thread(target=forwarder.stdout.read, daemon=True).start()
                yield int(found[1])
            finally:
                forwarder.kill()

    def make_writable(self, *folders: Path) -> None:
        """What pods put on the volume belongs to their users, and not to whoever runs the tests."""
        if present := [folder.relative_to(self.volume) for folder in folders if folder.exists()]:
            # A running job may remove a file on the way.
            self.provider.as_root('chmod -Rf a+rwX "$@" || true', *present)

    def set_up_node(self, node: str) -> None:
        """Waits for the node, and gives it the labels and GPUs of the test topology."""
        path = f"/api/v1/nodes/{node}"
        wait_for(f"{node} to be ready", lambda: _is_ready(self.get(path)), timeout=180)
        if node == CONTROL:
            taints = [{"key": CONTROL_ROLE, "effect": "NoSchedule"}]
            self.request(
                "PATCH", path, {"metadata": {"labels": {CONTROL_ROLE: ""}}, "spec": {"taints": taints}}
            )
            return
        self.request("PATCH", path, {"metadata": {"labels": GPU_NODES[node].labels()}})
        gpus = {"nvidia.com/gpu": str(GPUS_PER_NODE)}
        self.request("PATCH", f"{path}/status", {"status": {"capacity": gpus, "allocatable": gpus}})

    def power_off(self, node: str) -> None:
        _fault("off", node).touch()
        self.provider.power_off(node)

    def power_on(self, node: str) -> None:
        # A kubelet that restarts resets the GPUs in its status, so they are set again once it has reported.
        if _fault("off", node).exists():
            self.provider.power_off(node)
            reported = _heartbeat(self.get(f"/api/v1/nodes/{node}"))
            self.provider.power_on(node)
            _fault("cut", node).unlink(missing_ok=True)
            wait_for(f"{node} to report", lambda: _heartbeat(self.get(f"/api/v1/nodes/{node}")) != reported)
            self.set_up_node(node)
            _fault("off", node).unlink()

    def cut_off(self, node: str) -> None:
        _fault("cut", node).touch()
        self.provider.cut_off(node)

    def reconnect(self, node: str) -> None:
        if _fault("cut", node).exists():
            self.provider.reconnect(node)
            _fault("cut", node).unlink()
            wait_for(f"{node} to be ready", lambda: _is_ready(self.get(f"/api/v1/nodes/{node}")))

    def stop_api_server(self) -> None:
        (FAULTS / "api").touch()
        self.provider.stop_api_server()

    def start_api_server(self) -> None:
        if (FAULTS / "api").exists():
            self.provider.start_api_server()
            (FAULTS / "api").unlink()
            wait_for("the API server", self.api.is_ready)

    def heal(self) -> None:
        """Undoes every fault that is in force."""
        self.start_api_server()
        for node in self.nodes:
            self.power_on(node)
            self.reconnect(node)

    def save_logs(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        views = {
            "events.txt": ("get", "events", "-A", "--sort-by=.lastTimestamp"),
            "pods.yaml": ("get", "pods", "-A", "-o", "yaml"),
            "jobs.yaml": ("get", "trainingjobs", "-A", "-o", "yaml"),
            "nodes.yaml": ("get", "nodes", "-o", "yaml"),
            "operator.log": ("logs", "-n", NAMESPACE, f"deployment/{RELEASE}", "--all-pods"),
        }
        if self.api.is_ready():
            for name, arguments in views.items():
                result = self.kubectl(*arguments, "--request-timeout=15s", check=False)
                (folder / name).write_text(result.stdout + result.stderr)
        self.provider.save_logs(folder / "nodes")


def _fault(kind: str, node: str) -> Path:
    if node not in GPU_NODES:
        raise ValueError(f"tests may break only {', '.join(GPU_NODES)}, not {node!r}")
    return FAULTS / f"{kind}-{node}"


def _image_values(image: str) -> dict[str, str]:
    repository, _, tag = image.rpartition(":")
    return {"repository": repository, "tag": tag}


def _ready_condition(node: dict[str, Any] | None) -> dict[str, str]:
    conditions = node["status"].get("conditions", []) if node else []
    return next((condition for condition in conditions if condition["type"] == "Ready"), {})


def _heartbeat(node: dict[str, Any] | None) -> str | None:
    return _ready_condition(node).get("lastHeartbeatTime")


def _is_ready(node: dict[str, Any] | None) -> bool:
    """Ready, and rid of the taints that it bore while it was not."""
    if node is None or _ready_condition(node).get("status") != "True":
        return False
    absent = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
    return not any(taint["key"] in absent for taint in node["spec"].get("taints", []))
