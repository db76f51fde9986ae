"""Shares this machine's GPUs out among the workers."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from drawbar.probe.machine import Machine, labels
from drawbar_api import names
from drawbar_api.spec import JobSpec, Placement
from drawbar_api.status import PlacementStatus, Share
from drawbar_api.units import parse_quantity
from drawbar_cli.errors import AnswerIsNo

# The driver's index, or a UUID, of which nothing more is known.
Device = int | str


@dataclass(frozen=True)
class Allotment:
    devices: Sequence[tuple[Device, ...]]  # by worker
    simulated: bool = False
    nvlink: Share = "None"
    gds: Share = "None"

    @property
    def summary(self) -> PlacementStatus:
        return PlacementStatus(workers=len(self.devices), spans={"node": 1}, nvlink=self.nvlink, gds=self.gds)


def allot(spec: JobSpec, simulate: bool) -> Allotment:
    if not spec.workers.gpus_per_worker:
        return Allotment([()] * spec.workers.count)
    if not simulate:
        from drawbar.probe.nvml import survey

        return share(spec, survey(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    for need in ("nvlink", "gds"):
        if getattr(spec.placement, need) == "Required":
            raise AnswerIsNo(f"placement.{need} is Required, which simulated GPUs cannot meet")
    return Allotment([()] * spec.workers.count, simulated=True)


def share(spec: JobSpec, machine: Machine, visible: str | None) -> Allotment:
    workers, placement, each = spec.workers, spec.placement, spec.workers.gpus_per_worker
    present = _visible(machine, visible)
    usable = [device for device in present if _suits(device, machine, placement)]
    sets = [] if placement.nvlink == "Ignored" else list(_linked_sets(usable, each, machine))
    if placement.nvlink != "Required":
        rest = [device for device in usable if not any(device in linked for linked in sets)]
        sets += [tuple(rest[at : at + each]) for at in range(0, len(rest) - each + 1, each)]
    grain = placement.groups.size if placement.groups else 1
    allowed = range(workers.min or workers.count, workers.count + 1)
    sizes = [size for size in allowed if size % workers.multiple_of == size % grain == 0]
    if len(sets) < sizes[0]:
        facts = [
            f"the job needs {sizes[0]} worker(s) with {each} GPU(s) each, and this machine has {len(present)}"
        ]
        facts += machine.problems
        if len(present) < len(machine.gpus):
            facts.append(f"CUDA_VISIBLE_DEVICES hides {len(machine.gpus) - len(present)}")
        if len(usable) < len(present):
            facts.append(f"{len(present) - len(usable)} do not meet placement.gpuProducts or minGpuMemory")
        if len(usable) >= sizes[0] * each:
            raise AnswerIsNo(
                f"placement.nvlink is Required, and NVLink joins only {len(sets)} set(s) of {each} GPUs"
            )
        raise AnswerIsNo(f"{'; '.join(facts)}. To train on the CPU, add --simulate-gpus")
    chosen = sets[: max(size for size in sizes if size <= len(sets))]
    joined = [each > 1 and _are_linked(devices, machine) for devices in chosen]
    return Allotment(chosen, nvlink="All" if all(joined) else "Some" if any(joined) else "None")


def _visible(machine: Machine, visible: str | None) -> list[Device]:
    if visible is None:
        return list(machine.gpus)
    devices = [int(word) if word.isdecimal() else word for word in map(str.strip, visible.split(","))]

    def exists(device: Device) -> bool:
        return device in machine.gpus or (bool(machine.gpus) and str(device).startswith(("GPU-", "MIG-")))

    # CUDA stops reading the list at the first entry that it does not know.
    return list(dict.fromkeys(itertools.takewhile(exists, devices)))


def _suits(device: Device, machine: Machine, placement: Placement) -> bool:
    if isinstance(device, str):
        return not placement.gpu_products and placement.min_gpu_memory is None
    gpu = machine.gpus[device]
    product = labels(Machine({device: gpu}), None)[f"{names.GROUP}/gpu-product"]
    wanted = [name.replace(" ", "-") for name in placement.gpu_products]
    allowed = not wanted or product in wanted
    return allowed and gpu.memory >= parse_quantity(placement.min_gpu_memory or 0)


def _are_linked(devices: Sequence[Device], machine: Machine) -> bool:
    return all(
        isinstance(one, int) and isinstance(other, int) and machine.link(one, other).path == "nvlink"
        for one, other in itertools.combinations(devices, 2)
    )


def _linked_sets(devices: Sequence[Device], size: int, machine: Machine) -> Iterator[tuple[Device, ...]]:
    def grow(chosen: tuple[Device, ...], candidates: Sequence[Device]) -> tuple[Device, ...] | None:
        if len(chosen) == size:
            return chosen
        for at, device in enumerate(candidates[: max(0, len(candidates) + len(chosen) - size + 1)]):
            peers = [other for other in candidates[at + 1 :] if _are_linked((device, other), machine)]
            if found := grow((*chosen, device), peers):
                return found
        return None

    while found := grow((), devices):
        yield found
        devices = [device for device in devices if device not in found]


def require_gds(folder: Path) -> None:
    from drawbar.checkpoint.gds import prove_gds

    if not (proof := prove_gds(folder)).proven:
        raise AnswerIsNo(f"placement.gds is Required, and GDS does not work in {folder}: {proof.cause}")
