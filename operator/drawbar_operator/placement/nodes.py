"""A node as placement sees it: where it sits, what it has, and whether it may be used."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from drawbar_api.names import GDS_LABEL, GROUP, NVLINK_SIZE_LABEL, P2P_LABEL
from drawbar_operator.placement.resources import PODS, Resources, read_amounts

LEVELS = ("zone", "block", "rack", "nvlinkDomain", "node")
NODE_LEVEL = LEVELS.index("node")

DEFAULT_LEVELS: Mapping[str, tuple[str, ...]] = {
    "zone": ("topology.kubernetes.io/zone",),
    "block": (
        "drawbar.dev/block",
        "cloud.google.com/gce-topology-block",
        "topology.k8s.aws/network-node-layer-2",
        "oci.oraclecloud.com/rdma.network_block_id",
        "ib.coreweave.cloud/superpod",
        "backend.coreweave.cloud/superpod",
        "fabric.topograph.run/tier-1",
        "network.topology.nvidia.com/spine",
    ),
    "rack": (
        "drawbar.dev/rack",
        "cloud.google.com/gce-topology-subblock",
        "topology.k8s.aws/network-node-layer-3",
        "oci.oraclecloud.com/rdma.local_block_id",
        "ib.coreweave.cloud/leafgroup",
        "backend.coreweave.cloud/leafgroup",
        "fabric.topograph.run/tier-0",
        "network.topology.nvidia.com/leaf",
    ),
    "nvlinkDomain": (
        "nvidia.com/gpu.clique",
        "topology.k8s.aws/ultraserver-id",
        "oci.oraclecloud.com/host.gpu_memory_fabric_id",
        "accelerator.topograph.run/domain",
        "network.topology.nvidia.com/accelerator",
    ),
}

# Best first. A node with no label counts as the last.
P2P_PATHS = ("nvlink", "pcie-switch", "pcie-host", "none")

_UNKNOWN = (None, "", "no-imds-data")
_KUBELET_DEFAULT_PODS = 110
_BAD_GPU_STATUS = {
    **dict.fromkeys(["GpuMemWatch", "GpuNvlinkWatch", "GpuPcieWatch"], "True"),  # NVSentinel
    **dict.fromkeys(["SysLogsXIDError", "SysLogsGPUFallenOff"], "True"),  # NVSentinel
    **dict.fromkeys(["GPUMissing", "NVLinkStatusInactive", "XIDErrors"], "True"),  # AKS
    **dict.fromkeys(["GpuEcc", "GpuXid", "GpuBus", "RdmaLink"], "True"),  # OCI
    "AcceleratedHardwareReady": "False",  # EKS
}


class Taint(NamedTuple):
    key: str
    value: str
    effect: str


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    ready: bool = False
    # The GPU health condition that is bad.
    fault: str | None = None
    cordoned: bool = False
    taints: tuple[Taint, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    allocatable: Resources = field(default_factory=dict)
    # The label's value at each level that has one, and the name at `node`.
    domains: Mapping[str, str] = field(default_factory=dict)
    # For each of LEVELS, an identifier that exactly the nodes of the same domain share.
    path: tuple[str, ...] = ()
    gpu_product: str | None = None
    gpu_memory: int = 0
    nvlink_size: int = 1
    p2p_rank: int = len(P2P_PATHS) - 1
    gds: bool = False


def read_node(raw: Mapping[str, Any], levels: Mapping[str, tuple[str, ...]] = DEFAULT_LEVELS) -> Node:
    """A node that cannot be understood is not ready, so that one odd node stops no job."""
    try:
        return parse_node(raw, levels)
    except (AttributeError, KeyError, TypeError, ValueError):
        metadata = raw.get("metadata")
        name = str(metadata.get("name", "")) if isinstance(metadata, Mapping) else ""
        return Node(name, domains={"node": name}, path=_path({"node": name}))


def parse_node(raw: Mapping[str, Any], levels: Mapping[str, tuple[str, ...]]) -> Node:
    name, labels = raw["metadata"]["name"], dict(raw["metadata"].get("labels") or {})
    spec, status = raw.get("spec") or {}, raw.get("status") or {}
    conditions = {each.get("type"): each.get("status") for each in status.get("conditions") or ()}
    domains = {}
    for level in LEVELS[:NODE_LEVEL]:
        values = (labels[key] for key in levels.get(level, ()) if labels.get(key) not in _UNKNOWN)
        if value := next(values, None):
            domains[level] = value
    domains["node"] = name
    p2p = labels.get(P2P_LABEL)
    return Node(
        name=name,
        ready=conditions.get("Ready", "True") == "True",
        fault=next((kind for kind, bad in _BAD_GPU_STATUS.items() if conditions.get(kind) == bad), None),
        cordoned=bool(spec.get("unschedulable")),
        taints=tuple(
            Taint(taint["key"], taint.get("value") or "", taint["effect"])
            for taint in spec.get("taints") or ()
            if taint["effect"] != "PreferNoSchedule"
        ),
        labels=labels,
        allocatable={PODS: _KUBELET_DEFAULT_PODS}
        | read_amounts(status.get("allocatable") or status.get("capacity")),
        domains=domains,
        path=_path(domains),
        gpu_product=labels.get("nvidia.com/gpu.product") or labels.get(f"{GROUP}/gpu-product") or None,
        gpu_memory=_number(labels.get("nvidia.com/gpu.memory") or labels.get(f"{GROUP}/gpu-memory")) << 20,
        nvlink_size=_number(labels.get(NVLINK_SIZE_LABEL)) or 1,
        p2p_rank=P2P_PATHS.index(p2p if p2p in P2P_PATHS else "none"),
        gds=labels.get(GDS_LABEL) == "true",
    )


def _path(domains: Mapping[str, str]) -> tuple[str, ...]:
    """A level with no label is named after the next narrower domain, so unknown never means close."""
    names: list[str] = []
    for level in reversed(LEVELS):
        names.append(domains[level] if level in domains else f"?{names[-1]}")
    return tuple(accumulate(reversed(names), "{}/{}".format))


def _number(label: str | None) -> int:
    return int(label) if label and label.isdecimal() and len(label) < 20 else 0
