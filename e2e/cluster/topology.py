"""The nodes of the test cluster. Their GPUs exist only as labels and as a number in the node's status.

zone z1, block b1
├── rack a   node1 NVLink GDS   node2 NVLink   node3 GDS
├── rack b   node4 NVLink GDS   node5 NVLink GDS
└── rack c   node6

`control` has no GPUs. It runs the operator, and tests never break it.
"""

from dataclasses import dataclass

CONTROL = "control"
CONTROL_ROLE = "node-role.kubernetes.io/control-plane"
GPUS_PER_NODE = 4


@dataclass(frozen=True)
class GpuNode:
    rack: str
    nvlink: bool
    gds: bool

    def labels(self) -> dict[str, str]:
        return {
            "topology.kubernetes.io/zone": "z1",
            "drawbar.dev/block": "b1",
            "drawbar.dev/rack": self.rack,
            "drawbar.dev/nvlink-size": str(GPUS_PER_NODE if self.nvlink else 1),
            "drawbar.dev/p2p": "nvlink" if self.nvlink else "pcie-host",
            "drawbar.dev/gds": str(self.gds).lower(),
            "nvidia.com/gpu.product": "Simulated-GPU",
            "nvidia.com/gpu.count": str(GPUS_PER_NODE),
            "nvidia.com/gpu.memory": "81920",
        }


GPU_NODES = {
    "node1": GpuNode("a", nvlink=True, gds=True),
    "node2": GpuNode("a", nvlink=True, gds=False),
    "node3": GpuNode("a", nvlink=False, gds=True),
    "node4": GpuNode("b", nvlink=True, gds=True),
    "node5": GpuNode("b", nvlink=True, gds=True),
    "node6": GpuNode("c", nvlink=False, gds=False),
}
ALL_NODES = (*GPU_NODES, CONTROL)
