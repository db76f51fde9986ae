"""What a placement amounts to, for status."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from drawbar_operator.placement.nodes import LEVELS, Node
from drawbar_operator.placement.request import Request

Share = Literal["All", "Some", "None"]


@dataclass(frozen=True, slots=True)
class Summary:
    workers: int
    spans: dict[str, int]
    nvlink: Share
    gds: Share


def summarize(request: Request, nodes: Sequence[Node]) -> Summary:
    """`nodes` has each worker's node. A level that none of them has a label for is left out of `spans`."""
    gpus = request.worker.gpus
    return Summary(
        workers=len(nodes),
        spans={
            level: len({node.path[depth] for node in nodes})
            for depth, level in enumerate(LEVELS)
            if any(level in node.domains for node in nodes)
        },
        nvlink=_share([gpus > 0 and node.nvlink_size >= max(gpus, 2) for node in nodes]),
        gds=_share([gpus > 0 and node.gds for node in nodes]),
    )


def _share(workers: list[bool]) -> Share:
    return "None" if not any(workers) else "All" if all(workers) else "Some"


def shares_nvlink_domain(nodes: Iterable[Node]) -> bool:
    """Two of the nodes are joined by NVLink, which pods can use only through a ComputeDomain."""
    domains = {node.name: node.domains.get("nvlinkDomain") for node in nodes}
    return any(domain and count > 1 for domain, count in Counter(domains.values()).items())
