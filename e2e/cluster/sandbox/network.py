"""A switch and a router in one network namespace, and a namespace per node. None has a route out."""

from pathlib import Path

from e2e.cluster.sandbox.host import environment
from e2e.cluster.shell import run
from e2e.cluster.topology import ALL_NODES

HUB = "hub"
HUB_ADDRESS = "10.77.0.1"
POD_RANGE = "10.78.0.0/16"


def address(node: str) -> str:
    return f"10.77.0.{11 + ALL_NODES.index(node)}"


def pod_range(node: str) -> str:
    return f"10.78.{1 + ALL_NODES.index(node)}.0/24"


def inside(machine: str) -> tuple[str, str]:
    """The prefix of a command that runs in this machine's network."""
    return ("nsenter", f"--net={_namespace(machine)}")


def create_hub() -> None:
    _create(HUB)
    _ip(
        HUB,
        "link add switch address 02:00:00:00:00:01 up type bridge",
        f"address add {HUB_ADDRESS}/24 dev switch",
        *(f"route add {pod_range(node)} via {address(node)}" for node in ALL_NODES),
    )


def plug_in(node: str) -> None:
    _create(node)
    # The same hardware address after every boot, so that peers' neighbour caches stay right.
    hardware = f"02:00:00:00:01:{ALL_NODES.index(node):02x}"
    peer = f"peer name eth0 address {hardware} netns {_namespace(node).name}"
    _ip(HUB, f"link add name {node} up master switch type veth {peer}")
    _ip(
        node,
        f"address add {address(node)}/24 dev eth0",
        "link set eth0 up",
        f"route add default via {HUB_ADDRESS}",
        f"route add unreachable {pod_range(node)}",
        *(f"route add {pod_range(other)} via {address(other)}" for other in ALL_NODES if other != node),
    )


def set_connected(node: str, connected: bool) -> None:
    _ip(HUB, f"link set dev {node} {'master switch' if connected else 'nomaster'}")


def unplug(node: str) -> None:
    if _namespace(node).exists():
        _ip(HUB, f"link delete dev {node}")
        _delete(node)


def remove_all() -> None:
    for machine in (*ALL_NODES, HUB):
        _delete(machine)


def _namespace(machine: str) -> Path:
    return Path(f"/run/netns/drawbar-{machine}")


def _create(machine: str) -> None:
    run("ip", "netns", "add", _namespace(machine).name, env=environment())
    run(*inside(machine), "sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
    _ip(machine, "link set lo up")


def _delete(machine: str) -> None:
    if _namespace(machine).exists():
        run("ip", "netns", "delete", _namespace(machine).name, env=environment())


def _ip(machine: str, *commands: str) -> None:
    run(*inside(machine), "ip", "-batch", "-", input="\n".join(commands) + "\n", env=environment())
