"""`drawbar.checkpoint` by itself, with each rank on a node of its own."""

import shutil

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner

from drawbar import checkpoint
from drawbar.checkpoint.export import export
from drawbar_cli.app import app
from tests.nfs.volume import looked_up
from tests.ranks import preload, run_ranks

pytestmark = pytest.mark.nfs
preload("drawbar.checkpoint.standalone")


def state(value):
    # Not a whole number of pages, and enough for every rank to write some.
    return {name: torch.full((300_001,), float(value)) for name in "abc"}


def loaded_values(path):
    found = state(-1)
    checkpoint.load(found, path)
    return torch.cat(list(found.values())).unique().tolist()


BETWEEN_SAVES = {
    "saved over": lambda path, number: None,
    "removed": lambda path, number: shutil.rmtree(path),
    "renamed": lambda path, number: path.rename(path.with_name(f"kept-{number}")),
    "its parent renamed": lambda path, number: path.parent.rename(path.parent.with_name(f"kept-{number}")),
}


def saves_and_loads(volume, between):
    path = volume.enter() / "runs/latest"
    found = []
    for number in range(3):
        saved = (
            checkpoint.async_save(state(1), path).result()
            if number == 1
            else checkpoint.save(state(number), path)
        )
        found += loaded_values(path)
        if dist.get_rank() == 0:
            BETWEEN_SAVES[between](path, number)
        dist.barrier()
    return found, saved.io


@pytest.mark.parametrize("between", BETWEEN_SAVES)
def test_every_rank_loads_what_was_last_saved_at_a_path(volume, between):
    assert run_ranks(3, saves_and_loads, volume, between) == [([0, 1, 2], "direct")] * 3


def first_save(volume):
    path = volume.enter() / "runs/latest"
    assert not path.exists()
    checkpoint.save(state(1), path)
    return loaded_values(path)


def test_ranks_that_found_nothing_to_resume_from_can_save_and_load_there(volume):
    assert run_ranks(3, first_save, volume) == [[1]] * 3


def test_a_link_that_another_node_has_moved_on_is_followed_to_its_new_end(volume):
    ours, theirs = volume.on(0), volume.on(1)
    (ours / "runs").mkdir()
    for number in range(2):
        assert not (theirs / f"runs/{number}").exists()
        checkpoint.save(state(number), ours / f"runs/{number}")
        (ours / "next").symlink_to(f"runs/{number}")
        (ours / "next").replace(ours / "latest")
        assert loaded_values(theirs / "latest") == [number]


def test_so_is_a_link_that_another_link_leads_through(volume):
    ours, theirs = volume.on(0), volume.on(1)
    (ours / "tags").mkdir()
    (ours / "latest").symlink_to("tags/best")
    for number in range(2):
        checkpoint.save(state(number), ours / f"runs/{number}")
        (ours / "tags/next").symlink_to(f"../runs/{number}")
        (ours / "tags/next").replace(ours / "tags/best")
        assert loaded_values(theirs / "latest") == [number]


@pytest.mark.parametrize("command", ["inspect", "export"])
def test_commands_find_a_checkpoint_that_was_looked_for_too_early(volume, command):
    ours, theirs = volume.on(0), volume.on(1)
    (theirs / "config.json").write_text('{"model_type": "llama"}')
    (ours / "runs").mkdir()
    looked_up(theirs, "runs")
    rest = [theirs / "out", "--config", theirs / "config.json"] if command == "export" else []
    arguments = list(map(str, [command, theirs / "runs/latest", *rest]))
    assert "does not exist" in CliRunner().invoke(app, arguments).output
    checkpoint.save({"model": torch.nn.Linear(2, 2)}, ours / "runs/latest")
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.output


def test_an_export_does_not_overwrite_one_that_another_node_has_just_made(volume):
    checkpoint.save({"model": torch.nn.Linear(2, 2)}, volume.on(0) / "latest")
    (volume.on(0) / "models").mkdir()
    looked_up(volume.on(1), "models")
    assert not (volume.on(1) / "models/out").exists()
    export(volume.on(0) / "latest", volume.on(0) / "models/out", config={"model_type": "first"})
    with pytest.raises(checkpoint.StorageError, match="is not empty"):
        export(volume.on(1) / "latest", volume.on(1) / "models/out", config={"model_type": "second"})
    assert "first" in (volume.server / "models/out/config.json").read_text()


def test_a_node_that_only_watches_sees_each_new_checkpoint(volume):
    ours, theirs = volume.on(0) / "latest", volume.on(1) / "latest"
    assert not theirs.exists()
    for number, between in enumerate(["saved over", "renamed", "removed", "saved over"]):
        checkpoint.save(state(number), ours, step=number)
        assert checkpoint.verify(theirs).step == number
        assert loaded_values(theirs) == [number]
        BETWEEN_SAVES[between](ours, number)


def test_nodes_take_turns_to_save_at_one_path(volume):
    for node in (0, 1):
        assert not (volume.on(node) / "runs/latest").exists()
    for number, node in enumerate([0, 1, 0, 1]):
        checkpoint.save(state(number), volume.on(node) / "runs/latest")
        assert loaded_values(volume.server / "runs/latest") == [number]
        if number == 2:
            BETWEEN_SAVES["renamed"](volume.on(0) / "runs/latest", number)
    assert loaded_values(volume.server / "runs/kept-2") == [2]
