"""Seeded clusters for the placement benchmark, and the two simple rules that it compares with."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence

from drawbar_api.names import GDS_LABEL, GPU_RESOURCE, NVLINK_SIZE_LABEL, P2P_LABEL
from drawbar_operator.placement import LEVELS, Node, Usage, read_node

GPUS_PER_NODE = 8
ZONES = 3
NODES_PER_RACK = 18
RACKS_PER_BLOCK = 14


def fragmented(size: int, seed: int) -> tuple[list[Node], list[Usage]]:
    """Other pods hold part or all of a node, on a fifth to three fifths of each rack's nodes."""
    rng = random.Random(seed)
    nodes, usage = [], []
    busy_share = 0.0
    for number in range(size):
        rack, place = divmod(number, NODES_PER_RACK)
        block = rack // RACKS_PER_BLOCK
        if place == 0:
            busy_share = rng.uniform(0.2, 0.6)
        name = f"node-{number:05}"
        labels = {
            "topology.kubernetes.io/zone": f"zone-{block % ZONES}",
            "drawbar.dev/block": f"block-{block}",
            "drawbar.dev/rack": f"rack-{rack}",
            "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3",
            NVLINK_SIZE_LABEL: str(GPUS_PER_NODE),
            P2P_LABEL: "nvlink",
            GDS_LABEL: "true",
        }
        allocatable = {GPU_RESOURCE: GPUS_PER_NODE, "cpu": "192", "memory": "2Ti", "pods": "110"}
        nodes.append(
            read_node({"metadata": {"name": name, "labels": labels}, "status": {"allocatable": allocatable}})
        )
        if rng.random() < busy_share:
            taken = {GPU_RESOURCE: rng.choice([1, 2, 4, 6, 8]), "cpu": 16_000, "pods": 1}
            usage.append(Usage("others", f"pod-{number}", name, taken))
    return nodes, usage


def free_slots(nodes: Sequence[Node], usage: Sequence[Usage], gpus: int) -> list[Node]:
    """Each node, once for every worker that it has room for."""
    used: Counter[str] = Counter()
    for pod in usage:
        used[pod.node] += pod.resources[GPU_RESOURCE]
    return [node for node in nodes for _ in range((GPUS_PER_NODE - used[node.name]) // gpus)]


def roomiest_first(slots: list[Node], workers: int, level: int = 0) -> list[Node]:
    """Fills the domain with the most room, then the next, at every level."""
    if level == len(LEVELS):
        return slots[:workers]
    domains = defaultdict(list)
    for node in slots:
        domains[node.path[level]].append(node)
    chosen: list[Node] = []
    for domain in sorted(domains.values(), key=len, reverse=True):
        if len(chosen) < workers:
            chosen += roomiest_first(domain, workers - len(chosen), level + 1)
    return chosen
