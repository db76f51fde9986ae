"""etcd, the API server, the controllers, the scheduler and DNS, all in the hub's network."""

import socket
import sys
from pathlib import Path

from e2e.cluster import apiserver
from e2e.cluster.paths import KUBECONFIG
from e2e.cluster.sandbox import cgroups, network
from e2e.cluster.sandbox.host import HOME, spawn
from e2e.cluster.sandbox.network import HUB, HUB_ADDRESS
from e2e.cluster.topology import ALL_NODES

API_PORT = 6443
ETCD_PORT = 2379
URL = f"https://{HUB_ADDRESS}:{API_PORT}"
CA_FILE = HOME / "api.crt"
ADMIN_KUBECONFIG = HOME / "admin.kubeconfig"

COREFILE = f"""
cluster.local in-addr.arpa ip6.arpa {{
    bind {HUB_ADDRESS}
    kubernetes cluster.local in-addr.arpa ip6.arpa {{
        kubeconfig {ADMIN_KUBECONFIG} drawbar
    }}
}}
. {{
    bind {HUB_ADDRESS}
    template ANY ANY {{
        rcode NXDOMAIN
    }}
}}
"""


def start() -> dict[str, str]:
    """Starts etcd and the API server. Returns the token of each node, and of `system:kube-proxy`."""
    users = {"admin": "system:masters", "system:kube-proxy": "system:kube-proxies"}
    users |= {f"system:node:{node}": "system:nodes" for node in ALL_NODES}
    tokens = apiserver.issue_credentials(HOME, HUB_ADDRESS, users)
    admin = tokens.pop("admin")
    _spawn("etcd", *apiserver.etcd_command(HOME, ETCD_PORT, ETCD_PORT + 1))
    start_api_server()
    apiserver.write_kubeconfig(ADMIN_KUBECONFIG, URL, CA_FILE, admin)
    apiserver.write_kubeconfig(KUBECONFIG, f"https://127.0.0.1:{_start_relay()}", CA_FILE, admin)
    return tokens


def start_api_server() -> None:
    command = apiserver.api_server_command(HOME, HUB_ADDRESS, API_PORT, ETCD_PORT)
    flags = ("--kubelet-preferred-address-types=InternalIP", "--enable-admission-plugins=NodeRestriction")
    spawn("api", "kube-apiserver", *network.inside(HUB), *command, *flags)


def stop_api_server() -> None:
    cgroups.kill("api")


def start_controllers() -> None:
    """Call this once the API server is ready: a client that is too early backs off for seconds."""
    programs = apiserver.server_programs()
    common = (
        f"--kubeconfig={ADMIN_KUBECONFIG}",
        "--leader-elect=false",
        "--secure-port=0",
        "--kube-api-qps=500",
        "--kube-api-burst=1000",
    )
    _spawn("kube-scheduler", programs / "kube-scheduler", *common)
    _spawn(
        "kube-controller-manager",
        programs / "kube-controller-manager",
        *common,
        f"--service-account-private-key-file={HOME}/api.key",
        f"--root-ca-file={CA_FILE}",
        # A claim that is seen just before its volume waits for the next pass.
        "--pvclaimbinder-sync-period=1s",
        f"--flex-volume-plugin-dir={HOME}/volume-plugins",
    )
    (HOME / "Corefile").write_text(COREFILE)
    _spawn("coredns", "coredns", "-conf", HOME / "Corefile")


def _start_relay() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script = Path(__file__).with_name("relay.py")
        command = (sys.executable, "-I", script, listener.fileno(), HUB_ADDRESS, API_PORT)
        spawn(HUB, "relay", *network.inside(HUB), *command, pass_fds=(listener.fileno(),))
        return listener.getsockname()[1]


def _spawn(name: str, *command: object) -> None:
    spawn(HUB, name, *network.inside(HUB), *command)
