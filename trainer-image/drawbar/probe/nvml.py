"""Asks NVIDIA's driver about this machine. It creates no CUDA context, so it is safe beside a job."""

from collections.abc import Callable
from itertools import combinations
from typing import Any

import pynvml

from drawbar.probe.machine import Gpu, Link, Machine

# NVML_P2P_CAPS_INDEX_READ, which some releases of nvidia-ml-py define as a tuple.
_P2P_READ = 0
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


def survey() -> Machine:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        missing = error.value in _NO_DRIVER
        return Machine(problems=("no NVIDIA driver is loaded" if missing else f"the driver fails: {error}",))
    try:
        return _survey()
    finally:
        _ask(pynvml.nvmlShutdown)


def _survey() -> Machine:
    handles, gpus, problems = {}, {}, []
    for index in range(_ask(pynvml.nvmlDeviceGetCount) or 0):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpus[index], handles[index] = _read_gpu(handle), handle
        except pynvml.NVMLError as error:
            problems.append(f"GPU {index} does not answer: {error}")
    if not gpus and not problems:
        problems.append("the driver sees no GPU")
    ends = {index: _nvlink_ends(handle) for index, handle in handles.items()}
    buses = {gpu.bus for gpu in gpus.values()}
    links = {}
    for one, other in combinations(gpus, 2):
        # A link that ends at no GPU ends at a switch.
        switched = min(sum(end not in buses for end in ends[gpu] or ()) for gpu in (one, other))
        direct = (ends[one] or []).count(gpus[other].bus)
        status = _ask(
            pynvml.nvmlDeviceGetP2PStatus, handles[one], handles[other], pynvml.NVML_P2P_CAPS_INDEX_NVLINK
        )
        all_down = [] in (ends[one], ends[other])
        if not all_down and (direct if status is None else status == pynvml.NVML_P2P_STATUS_OK):
            links[one, other] = Link("nvlink", direct or switched)
        else:
            links[one, other] = _over_pcie(handles[one], handles[other])
    return Machine(gpus, links, _ask(pynvml.nvmlSystemGetDriverVersion) or "", tuple(problems))


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    """None where the card, the driver or the hypervisor does not tell."""
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def _read_gpu(handle: Any) -> Gpu:
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return Gpu(
        name=pynvml.nvmlDeviceGetName(handle),
        bus=_bus(_ask(pynvml.nvmlDeviceGetPciInfo, handle)) or "unknown",
        memory=memory.total if memory else 0,
        memory_used=memory.used if memory else 0,
        # The current generation drops while a card idles. This is the most that card and slot allow.
        pcie_generation=_ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle) or 0,
        pcie_lanes=_ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle) or 0,
        most_pcie_lanes=_ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle) or 0,
    )


def _bus(pci: Any) -> str:
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}" if pci else ""


def _nvlink_ends(handle: Any) -> list[str] | None:
    """The address at the far end of each NVLink that is up. None if the driver tells of no link at all."""
    states = [
        _ask(pynvml.nvmlDeviceGetNvLinkState, handle, link) for link in range(pynvml.NVML_NVLINK_MAX_LINKS)
    ]
    if all(state is None for state in states):
        return None
    up = [link for link, state in enumerate(states) if state == pynvml.NVML_FEATURE_ENABLED]
    return [_bus(_ask(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)) for link in up]


def _over_pcie(one: Any, other: Any) -> Link:
    """Sharing a switch is not enough: the driver forbids peer-to-peer on most consumer cards."""
    if _ask(pynvml.nvmlDeviceGetP2PStatus, one, other, _P2P_READ) != pynvml.NVML_P2P_STATUS_OK:
        return Link("none")
    ancestor = _ask(pynvml.nvmlDeviceGetTopologyCommonAncestor, one, other)
    below_the_cpu = ancestor is not None and ancestor <= pynvml.NVML_TOPOLOGY_MULTIPLE
    return Link("pcie-switch" if below_the_cpu else "pcie-host")
