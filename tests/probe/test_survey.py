from dataclasses import replace

import pynvml
import pytest

from drawbar.checkpoint.gds import GdsProof
from drawbar.probe import __main__ as probe
from drawbar.probe.machine import Link, labels
from drawbar.probe.nvml import survey
from tests.placement.builders import node, outcome, request
from tests.probe import driver
from tests.probe.driver import Card

BOARD = driver.nvswitch_board()
# As in a DGX-1: two fully joined fours, and each GPU joined to its opposite in the other four.
CUBE = [Card("Tesla V100", 32, [n ^ 1, n ^ 2, n ^ 3, n ^ 4]) for n in range(8)]
MACHINES = {
    "an NVSwitch board": (BOARD, "8", "nvlink"),
    "a board with one GPU's links down": ([replace(BOARD[0], links_up=False), *BOARD[1:]], "7", "pcie-host"),
    "a board that has lost a GPU": ([replace(BOARD[0], lost=True), *BOARD[1:]], "7", "nvlink"),
    "bridged pairs": (driver.bridged_pairs(), "2", "pcie-host"),
    "one bridged pair": (driver.bridged_pairs()[:2], "2", "nvlink"),
    "a cube mesh, connected but not all to all": (CUBE, "4", "pcie-host"),
    "PCIe cards under one switch": ([Card("NVIDIA L40S", 48, pcie_switch=0)] * 4, "1", "pcie-switch"),
    "PCIe cards under two": (
        [Card("NVIDIA L40S", 48, pcie_switch=n // 2) for n in range(4)],
        "1",
        "pcie-host",
    ),
    "cards that the driver denies peer-to-peer": (driver.consumer_cards(), "1", "none"),
    "a single GPU": (BOARD[:1], "1", "none"),
    "a driver with no GPU": ([], "1", "none"),
}


def surveyed(monkeypatch, cards, **details):
    driver.install(monkeypatch, cards, **details)
    return survey()


@pytest.mark.parametrize(("cards", "nvlink_size", "p2p"), MACHINES.values(), ids=MACHINES)
def test_the_labels_tell_the_links(monkeypatch, cards, nvlink_size, p2p):
    found = labels(surveyed(monkeypatch, cards), gds=None)
    assert (found["drawbar.dev/nvlink-size"], found["drawbar.dev/p2p"]) == (nvlink_size, p2p)


def test_with_no_driver_nothing_is_claimed_and_an_old_model_label_is_removed(monkeypatch):
    machine = surveyed(monkeypatch, BOARD, init=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    assert machine.problems == ("no NVIDIA driver is loaded",)
    assert labels(machine, probe.gds_works(machine, None, earlier=True)) == {
        "drawbar.dev/nvlink-size": "1",
        "drawbar.dev/p2p": "none",
        "drawbar.dev/gds": "false",
        "drawbar.dev/gpu-product": None,
        "drawbar.dev/gpu-memory": None,
    }


def test_a_driver_that_cannot_tell_peer_to_peer_is_believed_only_about_direct_links(monkeypatch):
    machine = surveyed(monkeypatch, driver.bridged_pairs(), without=["nvmlDeviceGetP2PStatus"])
    assert (machine.link(0, 1), machine.link(0, 2)) == (Link("nvlink", 4), Link("none"))


def test_placement_understands_what_the_probe_publishes(monkeypatch):
    probed = node("probed", labels=labels(surveyed(monkeypatch, BOARD), gds=True))
    wanted = request(
        nvlink="Required", gds="Required", minGpuMemory="80Gi", gpuProducts=["NVIDIA-H100-80GB-HBM3"]
    )
    assert outcome([node("plain"), probed], wanted) == ["probed"]


def test_a_node_with_two_models_has_a_valid_label_of_its_own_and_the_lesser_memory(monkeypatch):
    found = labels(surveyed(monkeypatch, [Card("Quadro (Ada) 6000", 48), Card("A" * 61 + " B", 16)]), None)
    assert (found["drawbar.dev/gpu-product"], found["drawbar.dev/gpu-memory"]) == ("A" * 61 + "-B", "16384")


def test_gds_is_tried_until_it_is_proven_but_never_beside_a_job(monkeypatch, tmp_path):
    idle, busy = (surveyed(monkeypatch, [replace(BOARD[0], gibibytes_used=used)]) for used in (0.5, 60))
    trials = []
    monkeypatch.setattr(probe, "prove_gds", lambda folder: trials.append(folder) or GdsProof(True))
    assert probe.gds_works(busy, tmp_path, earlier=None) is None
    assert probe.gds_works(idle, tmp_path, earlier=True) is True
    assert probe.gds_works(idle, None, earlier=None) is None
    assert trials == []
    assert probe.gds_works(idle, tmp_path, earlier=False) is True
    assert "drawbar.dev/gds" not in labels(idle, None)
