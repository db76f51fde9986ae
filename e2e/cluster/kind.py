"""kind as a provider: each node is a Docker container."""

import itertools
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import yaml

from e2e.cluster.api import Api
from e2e.cluster.builders import Docker
from e2e.cluster.images import Image
from e2e.cluster.paths import BIN, KUBECONFIG, STATE, VOLUME, VOLUME_ON_NODES
from e2e.cluster.provider import Provider
from e2e.cluster.shell import run, wait_for
from e2e.cluster.topology import ALL_NODES, CONTROL, GPU_NODES

CLUSTER = "drawbar"
CONTAINERS = {
    CONTROL: f"{CLUSTER}-control-plane",
    **{node: f"{CLUSTER}-worker{number if number > 1 else ''}" for number, node in enumerate(GPU_NODES, 1)},
}
CTR = ("ctr", "--namespace=k8s.io")
MANIFEST = "/etc/kubernetes/manifests/kube-apiserver.yaml"
PARKED_MANIFEST = "/etc/kubernetes/kube-apiserver.yaml"
DROP_RULES = (("PREROUTING", "-i", "eth0", "-j", "DROP"), ("POSTROUTING", "-o", "eth0", "-j", "DROP"))


class Kind(Provider):
    name = "kind"

    def obstacle(self) -> str | None:
        if missing := [program for program in ("docker", "kind") if not shutil.which(program)]:
            return f"it needs {' and '.join(missing)} on PATH"
        return "Docker does not answer" if run("docker", "version", check=False).returncode else None

    def builder(self) -> Docker:
        return Docker()

    def start(self, images: Sequence[Image]) -> None:
        config = yaml.safe_load(Path(__file__).with_name("kind.yaml").read_text())
        for node in config["nodes"]:
            node["extraMounts"] = [{"hostPath": str(VOLUME), "containerPath": VOLUME_ON_NODES}]
        flags = [f"--image={image}"] if (image := os.environ.get("KIND_NODE_IMAGE")) else []
        flags += ["--config=-", f"--kubeconfig={KUBECONFIG}", "--retain"]
        run("kind", "create", "cluster", *flags, input=json.dumps(config))
        # kind does not wait for DNS. Its pods go to the node that tests never break.
        kubectl = (
            BIN / "kubectl",
            f"--kubeconfig={KUBECONFIG}",
            f"--cache-dir={STATE}/cache",
            "-n",
            "kube-system",
        )
        pinned = {"spec": {"replicas": 1, "template": {"spec": {"nodeName": CONTROL}}}}
        run(*kubectl, "patch", "deployment/coredns", "--patch", json.dumps(pinned))
        run(*kubectl, "rollout", "status", "deployment/coredns", "--timeout=180s")

    def is_running(self) -> bool:
        described = run("docker", "container", "inspect", CONTAINERS[CONTROL], check=False).stdout
        return any(
            container["State"]["Running"]
            and f"{VOLUME}:{VOLUME_ON_NODES}" in container["HostConfig"]["Binds"]
            for container in json.loads(described or "[]")
        )

    def stop(self) -> None:
        if self.is_running():
            # Pods' files belong to users whose files the caller may not be able to remove.
            _exec(CONTROL, "sh", "-c", f"rm -rf {VOLUME_ON_NODES}/* {VOLUME_ON_NODES}/.[!.]*", check=False)
        with tempfile.TemporaryDirectory() as scratch:
            run("kind", "delete", "cluster", f"--name={CLUSTER}", f"--kubeconfig={scratch}/kubeconfig")

    def load(self, image: Image) -> None:
        lacking = [
            node for node in ALL_NODES if image.name not in _exec(node, *CTR, "images", "list", "-q").stdout
        ]
        if lacking:
            archive = STATE / "image.tar"
            run("docker", "save", "--output", archive, image.name)
            nodes = ",".join(CONTAINERS[node] for node in lacking)
            run("kind", "load", "image-archive", archive, f"--name={CLUSTER}", f"--nodes={nodes}")
            archive.unlink()

    def power_off(self, node: str) -> None:
        if run("docker", "inspect", "--format={{.State.Running}}", CONTAINERS[node]).stdout.strip() == "true":
            self.cut_off(node)
            run("docker", "kill", CONTAINERS[node])

    def power_on(self, node: str) -> None:
        run("docker", "start", CONTAINERS[node])

    def cut_off(self, node: str) -> None:
        for firewall, rule in itertools.product(_firewalls(node), DROP_RULES):
            _exec(node, firewall, "-w", "-t", "mangle", "-I", *rule)

    def reconnect(self, node: str) -> None:
        for firewall, rule in itertools.product(_firewalls(node), DROP_RULES):
            while _exec(node, firewall, "-w", "-t", "mangle", "-D", *rule, check=False).returncode == 0:
                pass

    def stop_api_server(self) -> None:
        _exec(CONTROL, "mv", MANIFEST, PARKED_MANIFEST)
        api = Api.from_kubeconfig(KUBECONFIG)

        # Left to the kubelet, the server would keep its open connections for another minute.
        def killed() -> bool:
            label = 'labels."io.kubernetes.container.name"==kube-apiserver'
            containers = _exec(CONTROL, *CTR, "containers", "list", "-q", label).stdout.split()
            for container in containers:
                _exec(CONTROL, *CTR, "tasks", "kill", "--signal=KILL", container, check=False)
            return not api.is_ready()

        wait_for("the API server to stop", killed)

    def start_api_server(self) -> None:
        _exec(CONTROL, "mv", PARKED_MANIFEST, MANIFEST)

    def as_root(self, script: str, *arguments: object) -> str:
        return _exec(
            CONTROL, "sh", "-c", f"cd {VOLUME_ON_NODES}; {script}", "sh", *map(str, arguments)
        ).stdout

    def save_logs(self, folder: Path) -> None:
        run("kind", "export", "logs", folder, f"--name={CLUSTER}", check=False)


def _firewalls(node: str) -> list[str]:
    """Where Docker gives the nodes IPv6 addresses, their kubelets use those, even in an IPv4 cluster."""
    addresses = "--format={{range .NetworkSettings.Networks}}{{.GlobalIPv6Address}}{{end}}"
    has_ipv6 = run("docker", "inspect", addresses, CONTAINERS[node]).stdout.strip()
    return ["iptables", "ip6tables"] if has_ipv6 else ["iptables"]


def _exec(node: str, *command: str, check: bool = True) -> subprocess.CompletedProcess[str]:
    return run("docker", "exec", CONTAINERS[node], *command, check=check)
