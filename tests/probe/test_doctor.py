import re

import pynvml
import pytest
from click.testing import CliRunner

from drawbar_cli.app import app
from tests.probe import driver


def doctor(monkeypatch, cards, *arguments, **details):
    driver.install(monkeypatch, cards, **details)
    return CliRunner().invoke(app, ["doctor", *map(str, arguments)], catch_exceptions=False)


def test_with_no_gpu_it_says_so_and_still_measures_the_folder(monkeypatch, tmp_path):
    result = doctor(monkeypatch, [], "--dir", tmp_path, init=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    assert result.exit_code == 0
    assert result.stdout.startswith("No NVIDIA GPU found: no NVIDIA driver is loaded.\n")
    assert re.search(r"writes [\d,]+ MiB/s, reads [\d,]+ MiB/s", result.stdout)
    assert result.stdout.endswith("GDS does not work: it needs an NVIDIA GPU.\n")
    assert not list(tmp_path.iterdir())


def test_it_draws_the_link_matrix(monkeypatch):
    printed = doctor(monkeypatch, driver.bridged_pairs()).stdout
    matrix = [
        "      GPU0  GPU1  GPU2  GPU3",
        "GPU0  -     NV4   CPU   CPU",
        "GPU1  NV4   -     CPU   CPU",
        "GPU2  CPU   CPU   -     NV4",
        "GPU3  CPU   CPU   NV4   -",
    ]
    assert "\n".join(matrix) in printed
    assert "GPU 0: NVIDIA RTX A6000, 48 GiB, PCIe 4 x16" in printed
    assert "drawbar.dev/nvlink-size=2" in printed and "Warning" not in printed


def test_it_counts_the_links_through_a_switch(monkeypatch):
    assert doctor(monkeypatch, driver.nvswitch_board()).stdout.count("NV18") == 8 * 7


def test_it_warns_of_a_card_on_few_lanes_and_of_one_that_is_lost(monkeypatch):
    printed = doctor(monkeypatch, [*driver.consumer_cards(), driver.Card("gone", 1, lost=True)]).stdout
    assert "Warning: GPU 1 has 4 of its 16 PCIe lanes" in printed
    assert "Warning: GPU 2 does not answer: GPU is lost" in printed


def test_a_folder_that_is_not_there_is_bad_input(monkeypatch, tmp_path):
    result = doctor(monkeypatch, [], "--dir", tmp_path / "absent")
    assert result.exit_code == 2 and "does not exist" in result.stderr


@pytest.mark.gpu
def test_on_a_real_driver_it_finds_the_gpu_that_torch_does_and_gives_a_verdict_on_gds(tmp_path):
    import torch

    printed = CliRunner().invoke(app, ["doctor", "--dir", str(tmp_path)], catch_exceptions=False).stdout
    assert re.search(rf"^GPU \d+: {re.escape(torch.cuda.get_device_name())}, \d+ GiB", printed, re.MULTILINE)
    assert re.search("^GDS (works|does not work): (?!the trial)", printed, re.MULTILINE), printed
    assert not list(tmp_path.iterdir())
