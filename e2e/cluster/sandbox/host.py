"""Where the sandbox lives on this machine, and how its programs are started."""

import subprocess
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from e2e.cluster.sandbox import cgroups
from e2e.cluster.tools import KUBERNETES, conda_prefix, debian_environment, debian_root

# One sandbox per machine, at a fixed place, so that any checkout can clear what another has left.
HOME = Path("/var/lib/drawbar-sandbox")


def node_programs() -> Path:
    return conda_prefix(f"kubernetes-node={KUBERNETES}", "coredns", "cni-plugins") / "bin"


def system_programs() -> Path:
    return debian_root("busybox-static", "containerd", "iproute2", "nftables", "runc")


@cache
def environment() -> dict[str, str]:
    variables = debian_environment(system_programs())
    return {**variables, "PATH": f"{node_programs()}:{variables['PATH']}"}


def spawn(
    group: str,
    name: str,
    *command: object,
    variables: Mapping[str, str] | None = None,
    pass_fds: tuple[int, ...] = (),
) -> None:
    """Starts a program that outlives this one. It ends when its cgroup is killed."""
    join = (
        'while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs" || exit; shift; done; shift; exec setsid -f "$@"'
    )
    words = [str(word) for word in (*cgroups.create(group), "--", *command)]
    (HOME / "logs").mkdir(exist_ok=True)
    with (HOME / "logs" / f"{name}.log").open("ab") as log:
        subprocess.run(
            ["sh", "-c", join, "spawn", *words],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=HOME,
            env={**environment(), **(variables or {})},
            pass_fds=pass_fds,
            check=True,
        )
