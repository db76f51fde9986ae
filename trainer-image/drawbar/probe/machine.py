"""One machine's GPUs and the links between them, and the node labels that follow from those."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from drawbar_api import names

# Best first.
Path = Literal["nvlink", "pcie-switch", "pcie-host", "none"]

_LABEL_LENGTH = 63


class Link(NamedTuple):
    path: Path
    # How many NVLinks make up the path, or 0 if that is not known.
    nvlinks: int = 0


class Gpu(NamedTuple):
    """Numbers that the driver does not tell are 0."""

    name: str
    bus: str
    memory: int
    memory_used: int
    pcie_generation: int
    pcie_lanes: int
    most_pcie_lanes: int


@dataclass(frozen=True)
class Machine:
    # By the driver's index. A GPU that does not answer is left out, and named in `problems`.
    gpus: Mapping[int, Gpu] = field(default_factory=dict)
    # By the pair's indices, the lower first.
    links: Mapping[tuple[int, int], Link] = field(default_factory=dict)
    driver: str = ""
    problems: tuple[str, ...] = ()

    def link(self, one: int, other: int) -> Link:
        return self.links[min(one, other), max(one, other)]

    @property
    def weakest_path(self) -> Path:
        return max((link.path for link in self.links.values()), key=get_args(Path).index, default="none")

    @property
    def nvlink_size(self) -> int:
        """The most GPUs of which every two are joined by NVLink."""
        return max(1, self._largest_clique(list(self.gpus)))

    def _largest_clique(self, candidates: list[int]) -> int:
        largest = 0
        for at, gpu in enumerate(candidates):
            peers = [other for other in candidates[at + 1 :] if self.link(gpu, other).path == "nvlink"]
            if len(peers) >= largest:
                largest = max(largest, 1 + self._largest_clique(peers))
        return largest


def labels(machine: Machine, gds: bool | None) -> dict[str, str | None]:
    """None removes a label. With `gds` None, that label is left to whoever set it."""
    models = sorted({gpu.name for gpu in machine.gpus.values()})
    # Spelled as GPU feature discovery does. A node with several models equals no node with one.
    product = re.sub(r"[^A-Za-z0-9._-]", "", "_".join(models).replace(" ", "-"))[:_LABEL_LENGTH].strip("._-")
    mebibytes = min((gpu.memory >> 20 for gpu in machine.gpus.values()), default=0)
    found = {
        names.NVLINK_SIZE_LABEL: str(machine.nvlink_size),
        names.P2P_LABEL: machine.weakest_path,
        f"{names.GROUP}/gpu-product": product or None,
        f"{names.GROUP}/gpu-memory": str(mebibytes) if mebibytes else None,
    }
    return found if gds is None else found | {names.GDS_LABEL: str(gds).lower()}
