"""The text of `drawbar doctor`."""

from pathlib import Path

from drawbar.checkpoint.gds import GdsProof
from drawbar.checkpoint.rate import Rate
from drawbar.probe.machine import Gpu, Link, Machine, labels

_MARKS = {
    "nvlink": ("NV", "NVLink, with the number of links"),
    "pcie-switch": ("SW", "peer-to-peer through a PCIe switch"),
    "pcie-host": ("CPU", "peer-to-peer through the CPU's PCIe ports"),
    "none": ("no", "no peer-to-peer: copies go through host memory"),
}


def gpus(machine: Machine) -> str:
    if not machine.gpus:
        return f"No NVIDIA GPU found: {'; '.join(machine.problems)}."
    lines = [f"NVIDIA driver {machine.driver}"]
    lines += [f"GPU {index}: {_describe(gpu)}" for index, gpu in machine.gpus.items()]
    lines += [f"Warning: {problem}" for problem in machine.problems]
    lines += [
        f"Warning: GPU {index} has {gpu.pcie_lanes} of its {gpu.most_pcie_lanes} PCIe lanes; "
        "look at its slot or riser, or again under load"
        for index, gpu in machine.gpus.items()
        if 0 < gpu.pcie_lanes < gpu.most_pcie_lanes
    ]
    return "\n".join([*lines, "", *(_matrix(machine) if machine.links else ["One GPU, so no links."])])


def _describe(gpu: Gpu) -> str:
    memory = f"{gpu.memory / 2**30:.0f} GiB" if gpu.memory else "memory unknown"
    pcie = f"PCIe {gpu.pcie_generation or '?'} x{gpu.pcie_lanes or '?'}"
    return f"{gpu.name}, {memory}, {pcie} at {gpu.bus}"


def _matrix(machine: Machine) -> list[str]:
    def mark(link: Link) -> str:
        return f"{_MARKS[link.path][0]}{link.nvlinks or ''}"

    rows = [["", *(f"GPU{index}" for index in machine.gpus)]]
    for one in machine.gpus:
        rows.append(
            [
                f"GPU{one}",
                *("-" if one == other else mark(machine.link(one, other)) for other in machine.gpus),
            ]
        )
    present = {link.path for link in machine.links.values()}
    legend = [f"{short}: {meaning}" for path, (short, meaning) in _MARKS.items() if path in present]
    return ["".join(cell.ljust(6) for cell in row).rstrip() for row in rows] + legend


def storage(directory: Path, rate: Rate, proof: GdsProof) -> str:
    speed = f"writes {rate.write / 2**20:,.0f} MiB/s, reads {rate.read / 2**20:,.0f} MiB/s"
    gds = "works: data went between GPU and storage with every fallback off" if proof.proven else None
    return (
        f"Storage in {directory}: {speed} ({rate.io} I/O from host memory, synced)\n"
        f"GDS {gds or f'does not work: {proof.cause}'}."
    )


def node_labels(machine: Machine, gds: bool | None) -> str:
    pairs = (f"  {key}={value}" for key, value in labels(machine, gds).items() if value is not None)
    return "\n".join(["As a Kubernetes node, it would have these labels:", *pairs])
