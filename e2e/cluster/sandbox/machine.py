"""A node: its own containerd, kubelet and kube-proxy, and a disk (its /var) that survives a power cut."""

import json
from pathlib import Path

from e2e.cluster.apiserver import write_kubeconfig
from e2e.cluster.paths import VOLUME, VOLUME_ON_NODES
from e2e.cluster.sandbox import cgroups, control_plane, network
from e2e.cluster.sandbox.host import HOME, node_programs, spawn

CONFIG = Path("/var/config")


def disk(node: str) -> Path:
    return HOME / node


def containerd_root(node: str) -> Path:
    return disk(node) / "lib/containerd"


def containerd_socket(node: str) -> Path:
    """On the node's disk, where the machine can reach it too."""
    return disk(node) / "containerd.sock"


def install(node: str, tokens: dict[str, str], pause_image: str) -> None:
    config = disk(node) / "config"
    for folder in ("config/cni", "log", "tmp", Path(VOLUME_ON_NODES).name):
        (disk(node) / folder).mkdir(parents=True)
    (disk(node) / "run").symlink_to("../run")
    for program, user in (("kubelet", f"system:node:{node}"), ("kube-proxy", "system:kube-proxy")):
        write_kubeconfig(
            config / f"{program}.kubeconfig", control_plane.URL, control_plane.CA_FILE, tokens[user]
        )
    (config / "resolv.conf").write_text(f"nameserver {network.HUB_ADDRESS}\n")
    (config / "containerd.toml").write_text(_containerd(pause_image))
    (config / "cni/pods.conflist").write_text(json.dumps(_pod_network(node)))
    (config / "kubelet.json").write_text(json.dumps(_kubelet()))
    (config / "kube-proxy.json").write_text(json.dumps(_kube_proxy()))


def boot(node: str) -> None:
    network.plug_in(node)
    containerd_socket(node).unlink(missing_ok=True)
    groups = [path for pair in zip(cgroups.create(node), cgroups.mounts(), strict=True) for path in pair]
    namespaces = ("--mount", "--uts", "--ipc", "--pid", "--cgroup")
    variables = {
        "NODE_NAME": node,
        "NODE_ADDRESS": network.address(node),
        "NODE_DISK": str(disk(node)),
        "VOLUME": str(VOLUME),
        "VOLUME_ON_NODE": VOLUME_ON_NODES,
    }
    # `unshare` leaves no parent behind: on cgroup v2 the node's own group must end up with no processes.
    init = ("unshare", *namespaces, "setsid", "--fork", "bash", Path(__file__).with_name("boot.sh"), *groups)
    spawn(node, node, *network.inside(node), *init, variables=variables)


def power_off(node: str) -> None:
    # The cable goes first, or the dying processes would close their connections politely.
    network.unplug(node)
    cgroups.kill(node)


def _containerd(pause_image: str) -> str:
    return f"""
version = 2
grpc.address = "/var/containerd.sock"
ttrpc.address = "/run/containerd/containerd.sock.ttrpc"
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause_image}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
stats_collect_period = 3600
cni = {{bin_dir = "{node_programs().parent}/lib/cni", conf_dir = "{CONFIG}/cni"}}
"""


def _pod_network(node: str) -> dict[str, object]:
    addresses = {
        "type": "host-local",
        "dataDir": "/run/pod-addresses",
        "subnet": network.pod_range(node),
        "routes": [{"dst": "0.0.0.0/0"}],
    }
    return {"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]}


def _kubelet() -> dict[str, object]:
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "containerRuntimeEndpoint": "unix:///var/containerd.sock",
        "clusterDNS": [network.HUB_ADDRESS],
        "clusterDomain": "cluster.local",
        "kubeAPIQPS": 200,
        "kubeAPIBurst": 400,
        # The machine's memory, swap and disk are not the node's to manage.
        "cgroupDriver": "cgroupfs",
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
        "makeIPTablesUtilChains": False,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    }


def _kube_proxy() -> dict[str, object]:
    return {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": f"{CONFIG}/kube-proxy.kubeconfig"},
        "mode": "nftables",
        "nftables": {"syncPeriod": "10m"},
        "clusterCIDR": network.POD_RANGE,
        "oomScoreAdj": 0,
        # Zero leaves the machine's own settings alone.
        "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
    }
