"""Saves that name the same path and should not, or different ones."""

import contextlib
import logging.handlers
import os

import pytest
import torch
import torch.distributed as dist

from drawbar.checkpoint import Checkpointer, StorageError, load, save
from drawbar.checkpoint.destinations import AnyPath
from drawbar.checkpoint.saving import SaveOptions
from tests.checkpoint.interrupts import at_call
from tests.ranks import run_ranks


def start(path, value):
    """A save that has its folder, as another process would have."""
    state = {"t": torch.tensor(value)}
    rival = Checkpointer(alone=True)._new_save(AnyPath(path), SaveOptions())
    rival.begin(state, background=False, overlap=False)
    return rival


@pytest.mark.parametrize("call", ["replace", "unlink", "rmdir"])
def test_two_saves_that_begin_together_leave_a_whole_checkpoint(tmp_path, call):
    save({"t": torch.tensor(0)}, tmp_path)
    rivals, committed = {}, []

    def finish(value):
        with contextlib.suppress(StorageError):
            if rival := rivals.pop(value, None):
                rival.finish()
                committed.append(value)

    with at_call(os, "mkdir", lambda: rivals.update({1: start(tmp_path, 1)})):
        rivals[2] = start(tmp_path, 2)
    with at_call(os, call, lambda: finish(1)):
        finish(2)
    finish(1)
    load(state := {}, tmp_path)
    assert committed == [state["t"].item()]


def test_a_save_is_no_failure_if_another_begins_after_its_commit(tmp_path):
    save({"t": torch.tensor(0)}, tmp_path)
    with at_call(os, "unlink", lambda: start(tmp_path, 2)):
        save({"t": torch.tensor(1)}, tmp_path)
    load(state := {}, tmp_path)
    assert state["t"] == 1


@pytest.mark.parametrize(("call", "kept"), [("replace", 0), ("unlink", 1)])
def test_a_save_that_clears_up_during_anothers_commit_leaves_a_whole_checkpoint(tmp_path, call, kept):
    save({"t": torch.tensor(0)}, tmp_path)
    first = start(tmp_path, 1)
    with at_call(os, call, lambda: start(tmp_path, 2)), contextlib.suppress(StorageError):
        first.finish()
    load(state := {}, tmp_path)
    assert state["t"] == kept and len(list(tmp_path.glob("*.safetensors"))) == 1


def test_no_shard_is_cleared_away_beside_a_manifest_that_cannot_be_read(tmp_path):
    save({"t": torch.tensor(0)}, tmp_path)
    (tmp_path / "rank-00000.safetensors").touch()
    (tmp_path / "manifest.json").write_text("cut")
    second = start(tmp_path, 1)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
    second.finish()
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


def warnings_of_saves(folder):
    logging.getLogger("drawbar").addHandler(log := logging.handlers.BufferingHandler(9))
    for name in ("same", f"rank{dist.get_rank()}"):
        save({"t": torch.ones(1)}, folder / name)
    return [record.getMessage() for record in log.buffer]


def test_ranks_that_name_different_paths_are_told_that_only_one_is_used(tmp_path):
    (warning,), others = run_ranks(2, warnings_of_saves, tmp_path)
    assert f"together in {tmp_path}/rank0, and not in {tmp_path}/rank1" in warning and not others
