"""etcd and kube-apiserver: their credentials and command lines, and the two alone for benchmarks."""

import json
import secrets
import socket
import subprocess
import tempfile
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from e2e.cluster.api import Api
from e2e.cluster.shell import ClusterError, run, wait_for
from e2e.cluster.tools import KUBERNETES, conda_prefix

SERVICE_RANGE = "10.96.0.0/16"
KUBERNETES_SERVICE = "10.96.0.1"


def server_programs() -> Path:
    return conda_prefix(f"kubernetes-server={KUBERNETES}", "etcd", "openssl") / "bin"


def issue_credentials(folder: Path, address: str, users: Mapping[str, str]) -> dict[str, str]:
    """Writes the server's key and certificate, and returns a token for each user, given with its group."""
    names = f"IP:{address},IP:127.0.0.1,IP:{KUBERNETES_SERVICE}"
    names += ",DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
    run(
        *(server_programs() / "openssl", "req", "-x509", "-days", "365", "-subj", "/CN=kube-apiserver"),
        *("-newkey", "rsa:2048", "-nodes"),
        *(
            "-addext",
            f"subjectAltName={names}",
            "-addext",
            "keyUsage=digitalSignature,keyEncipherment,keyCertSign",
        ),
        *("-keyout", folder / "api.key", "-out", folder / "api.crt"),
    )
    tokens = {user: secrets.token_hex(16) for user in users}
    rows = (f"{tokens[user]},{user},{user},{group}\n" for user, group in users.items())
    (folder / "tokens.csv").write_text("".join(rows))
    return tokens


def write_kubeconfig(path: Path, url: str, ca_file: Path, token: str) -> None:
    authority = b64encode(ca_file.read_bytes()).decode()
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [
            {"name": "drawbar", "cluster": {"server": url, "certificate-authority-data": authority}}
        ],
        "users": [{"name": "drawbar", "user": {"token": token}}],
        "contexts": [{"name": "drawbar", "context": {"cluster": "drawbar", "user": "drawbar"}}],
        "current-context": "drawbar",
    }
    path.touch(mode=0o600)
    path.write_text(json.dumps(config, indent=2))


def etcd_command(folder: Path, port: int, peer_port: int) -> list[str]:
    clients, peers = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{peer_port}"
    return [
        str(server_programs() / "etcd"),
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
        # The data is thrown away, and a disk that is busy with checkpoints must not stall the API.
        "--unsafe-no-fsync",
    ]


def api_server_command(folder: Path, address: str, port: int, etcd_port: int) -> list[str]:
    return [
        str(server_programs() / "kube-apiserver"),
        f"--etcd-servers=http://127.0.0.1:{etcd_port}",
        f"--bind-address={address}",
        f"--advertise-address={address}",
        f"--secure-port={port}",
        f"--tls-cert-file={folder}/api.crt",
        f"--tls-private-key-file={folder}/api.key",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=Node,RBAC",
        f"--service-account-key-file={folder}/api.key",
        f"--service-account-signing-key-file={folder}/api.key",
        "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
        f"--service-cluster-ip-range={SERVICE_RANGE}",
        "--allow-privileged",
    ]


@dataclass(frozen=True)
class BareApiServer:
    url: str
    token: str
    ca_file: Path
    kubeconfig: Path
    api: Api


@contextmanager
def bare_api_server(*flags: str) -> Iterator[BareApiServer]:
    """An API server on loopback, with no controllers, scheduler or kubelets. It needs no root.

    With no controller to create service accounts or lift a new node's taint, the admission plugins
    that wait for one are off.
    """
    with tempfile.TemporaryDirectory(prefix="drawbar-api-") as scratch, ExitStack() as processes:
        folder = Path(scratch)
        token = issue_credentials(folder, "127.0.0.1", {"admin": "system:masters"})["admin"]
        port, etcd_port, peer_port = _free_ports(3)
        url, ca_file = f"https://127.0.0.1:{port}", folder / "api.crt"
        write_kubeconfig(folder / "kubeconfig", url, ca_file, token)
        api = Api.from_kubeconfig(folder / "kubeconfig")
        log = folder / "log"
        serve = [
            *api_server_command(folder, "127.0.0.1", port, etcd_port),
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            *flags,
        ]
        commands = (etcd_command(folder, etcd_port, peer_port), serve)
        started = [processes.enter_context(_child(command, log)) for command in commands]

        def serves() -> bool:
            if any(process.poll() is not None for process in started):
                raise ClusterError(f"the API server did not start:\n{log.read_text()[-3000:]}")
            return api.is_ready() and api.get("/api/v1/namespaces/default") is not None

        wait_for("the API server", serves)
        yield BareApiServer(url, token, ca_file, folder / "kubeconfig", api)


@contextmanager
def _child(command: Sequence[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("ab") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            yield process
        finally:
            process.kill()


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]
