"""A stand-in for libnvidia-ml, the one part that needs hardware. The real nvidia-ml-py calls into it."""

import ctypes
from dataclasses import dataclass, field

import pynvml

SWITCH = None
_SWITCH_BUS = 0xF0


@dataclass
class Card:
    name: str
    gibibytes: int
    # The far end of each NVLink: a card's index, or SWITCH.
    nvlinks: list = field(default_factory=list)
    links_up: bool = True
    peer_to_peer: bool = True
    pcie_switch: int | None = None
    lanes: int = 16
    gibibytes_used: float = 0.5
    lost: bool = False


def nvswitch_board():
    return [Card("NVIDIA H100 80GB HBM3", 80, [SWITCH] * 18, pcie_switch=n // 2) for n in range(8)]


def bridged_pairs():
    return [Card("NVIDIA RTX A6000", 48, [n ^ 1] * 4) for n in range(4)]


def consumer_cards():
    return [Card("NVIDIA GeForce RTX 4090", 24, peer_to_peer=False, pcie_switch=0, lanes=n) for n in (16, 4)]


def install(monkeypatch, cards, init=pynvml.NVML_SUCCESS, without=()):
    functions = _Library(cards, init)

    def find(name):
        if name in without:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        function = getattr(functions, name.removeprefix("nvml").removeprefix("Device").split("_v")[0])
        return lambda *arguments: function(*map(_plain, arguments)) or pynvml.NVML_SUCCESS

    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", find)


def _plain(argument):
    """A handle becomes its card's index, and a reference its target. Refuses what ctypes would."""
    if isinstance(argument, pynvml.c_nvmlDevice_t):
        return ctypes.cast(argument, ctypes.c_void_p).value - 1
    if isinstance(argument, tuple):
        raise ctypes.ArgumentError("Don't know how to convert parameter")
    return getattr(argument, "_obj", argument)


class _Library:
    def __init__(self, cards, init):
        self.cards = cards
        self.InitWithFlags = lambda flags: init
        self.Shutdown = lambda: None

    def SystemGetDriverVersion(self, text, size):
        text.value = b"580.65.06"

    def GetCount(self, count):
        count.value = len(self.cards)

    def GetHandleByIndex(self, index, handle):
        if self.cards[index.value].lost:
            return pynvml.NVML_ERROR_GPU_IS_LOST
        ctypes.cast(ctypes.pointer(handle), ctypes.POINTER(ctypes.c_void_p))[0] = index.value + 1
        return None

    def GetName(self, gpu, text, size):
        text.value = self.cards[gpu].name.encode()

    def GetMemoryInfo(self, gpu, memory):
        memory.total = self.cards[gpu].gibibytes << 30
        memory.used = int(self.cards[gpu].gibibytes_used * 2**30)

    def GetPciInfo(self, gpu, pci):
        pci.bus = 0x10 + gpu

    def GetMaxPcieLinkGeneration(self, gpu, generation):
        generation.value = 4

    def GetCurrPcieLinkWidth(self, gpu, width):
        width.value = self.cards[gpu].lanes

    def GetMaxPcieLinkWidth(self, gpu, width):
        width.value = 16

    def GetNvLinkState(self, gpu, link, state):
        card = self.cards[gpu]
        if link >= len(card.nvlinks):
            return pynvml.NVML_ERROR_INVALID_ARGUMENT if card.nvlinks else pynvml.NVML_ERROR_NOT_SUPPORTED
        state.value = card.links_up
        return None

    def GetNvLinkRemotePciInfo(self, gpu, link, pci):
        end = self.cards[gpu].nvlinks[link]
        pci.bus = _SWITCH_BUS if end is SWITCH else 0x10 + end

    def GetP2PStatus(self, one, other, capability, status):
        first, second = self.cards[one], self.cards[other]
        if capability == pynvml.NVML_P2P_CAPS_INDEX_NVLINK:
            works = other in first.nvlinks or (SWITCH in first.nvlinks and SWITCH in second.nvlinks)
        else:
            works = first.peer_to_peer and second.peer_to_peer
        status.value = pynvml.NVML_P2P_STATUS_OK if works else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED

    def GetTopologyCommonAncestor(self, one, other, level):
        switch = self.cards[one].pcie_switch
        shared = switch is not None and switch == self.cards[other].pcie_switch
        level.value = pynvml.NVML_TOPOLOGY_SINGLE if shared else pynvml.NVML_TOPOLOGY_SYSTEM
