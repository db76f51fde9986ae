"""Paths that do not lead to one checkpoint for the whole of a read, or for all ranks."""

import os
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from drawbar.checkpoint import CheckpointError, StorageError, load, manifest, read_per_rank, save, verify
from drawbar.checkpoint.export import export
from tests.ranks import run_ranks

# The same path, and for each rank another folder.
OWN_DISK = "/proc/self/cwd"


def state(value):
    return {"model": {"weight": torch.full((3,), float(value))}}


def tries_to_load(path):
    found, error = state(-1), ""
    try:
        load(found, path)
    except StorageError as refusal:
        error = str(refusal)
    return error, found["model"]["weight"].unique().tolist()


def loads_from_own_disk(root, path, alone):
    for rank in range(dist.get_world_size()):
        if not alone or rank == dist.get_rank():
            save(state(rank), root / str(rank), alone=alone)
    os.chdir(root / str(dist.get_rank()))
    return tries_to_load(path)


def test_ranks_that_find_different_checkpoints_at_one_path_load_neither(tmp_path):
    for error, weight in run_ranks(2, loads_from_own_disk, tmp_path, OWN_DISK, False):
        assert "ranks 0 and 1 found different checkpoints" in error
        assert weight == [-1]


@pytest.mark.parametrize(("path", "alone"), [(".", False), (".", True), (OWN_DISK, True)])
def test_ranks_may_each_have_a_checkpoint_of_their_own(tmp_path, path, alone):
    assert run_ranks(2, loads_from_own_disk, tmp_path, path, alone) == [("", [0]), ("", [1])]


def after_the_first_manifest(act):
    parse, pending = manifest._parse, [act]

    def parse_and_act(document):
        while pending:
            pending.pop()()
        return parse(document)

    return patch.object(manifest, "_parse", parse_and_act)


def loads_while_a_link_moves(root):
    def move_on():
        (root / "latest").unlink()
        (root / "latest").symlink_to("new")
        dist.barrier()

    load(state(-1), root / "old")  # the first call makes a process group, and waits for all
    if dist.get_rank() == 1:
        dist.barrier()
        return tries_to_load(root / "latest")
    with after_the_first_manifest(move_on):
        return tries_to_load(root / "latest")


def test_a_single_ranks_checkpoint_that_is_replaced_between_two_readers_is_not_mixed(tmp_path):
    save(state(1), tmp_path / "old")
    save(state(2), tmp_path / "new")
    (tmp_path / "latest").symlink_to("old")
    for error, weight in run_ranks(2, loads_while_a_link_moves, tmp_path):
        assert "was replaced while it was being read" in error
        assert weight == [-1]


READERS = {
    "load": lambda path: load(state(-1), path),
    "verify": verify,
    "read_per_rank": lambda path: read_per_rank(path, "model"),
    "export": lambda path: export(path, path.with_name("out"), config={"model_type": "llama"}),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("more", [{}, {"more": torch.ones(9000)}], ids=["same size", "larger"])
def test_a_checkpoint_that_is_saved_over_during_a_read_is_not_called_damaged(tmp_path, reader, more):
    path = tmp_path / "latest"
    save(state(1), path)
    saved_over = after_the_first_manifest(lambda: save(state(2) | more, path))
    with saved_over, pytest.raises(StorageError, match="was replaced while it was being read"):
        READERS[reader](path)


def test_a_link_that_leads_to_itself_is_an_error_and_not_followed_for_ever(tmp_path):
    (tmp_path / "latest").symlink_to(f"../{tmp_path.name}/latest")
    with pytest.raises(CheckpointError, match="latest"):
        verify(tmp_path / "latest")
