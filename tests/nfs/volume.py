"""One NFS export, mounted by three clients with the default options, so each caches what it has looked up."""

import ctypes
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

NODES = range(3)
SERVER = Path("/run/server")
_IN_A_POD = Path("/run/volume")
_CLONE_NEWNS, _MS_BIND = 0x20000, 0x1000
# Version 3 keeps locks outside the protocol, and is often mounted without them.
_SOURCES = {"3": f"server:{SERVER} -o vers=3,nolock", "4.2": "server:/ -o vers=4.2"}


def mount_point(version, node):
    return Path(f"/run/nfs-{version}/{node}")


def mount(version, node):
    mount_point(version, node).mkdir(parents=True)
    script = f"hostname node{node} && mount.nfs {_SOURCES[version]} {mount_point(version, node)}"
    subprocess.run(
        ["nsenter", f"--net=/run/netns/node{node}", "unshare", "--uts", "sh", "-c", script], check=True
    )


def looked_up(root, relative):
    """Leaves the node sure of this path. A client trusts nothing that it has only just changed."""
    for _ in range(2):
        for part in [*reversed(Path(relative).parents), relative]:
            (root / part).stat()


@dataclass(frozen=True)
class Volume:
    version: str
    name: str

    @property
    def server(self):
        """What is really there. A change here is one that some other machine made."""
        return SERVER / self.name

    def on(self, node):
        return mount_point(self.version, node) / self.name

    def enter(self, first_node=0):
        """Mounts the volume as a pod would: at the same path for all ranks, each on a node of its own."""
        libc = ctypes.CDLL(None, use_errno=True)
        node = (first_node + dist.get_rank()) % len(NODES)
        _IN_A_POD.mkdir(exist_ok=True)
        if libc.unshare(_CLONE_NEWNS) or libc.mount(
            bytes(self.on(node)), bytes(_IN_A_POD), None, _MS_BIND, None
        ):
            raise OSError(ctypes.get_errno(), "the volume could not be mounted")
        return _IN_A_POD
