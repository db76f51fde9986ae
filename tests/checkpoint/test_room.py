"""A background save whose copy would not fit in the host's memory blocks instead."""

import itertools
import os
import sys

import pytest
import torch
import torch.distributed as dist

from benchmarks.checkpoint_costs import peak_of
from drawbar import memory
from drawbar.checkpoint import Checkpointer, StorageError, cuda, load
from drawbar.checkpoint.room import needed_for_copy, rooms
from tests.checkpoint.kvikio_library import activate
from tests.checkpoint.pretended_gpu import pretend_the_cpu_is_a_gpu
from tests.ranks import run_ranks

MIB, GIB = 1 << 20, 1 << 30
ENOUGH_FOR_128, TOO_LITTLE_FOR_128 = 390 * MIB, 380 * MIB


def test_ranks_share_each_pool_and_have_what_the_tightest_leaves():
    pod, other_pod, other_node = {"node": 90, "pod": 40}, {"node": 90}, {"node 2": 70}
    assert rooms([pod, pod, other_pod, other_node, {}]) == [20, 20, 30, 70, None]


@pytest.mark.parametrize(
    ("size", "on_gpu", "needed"),
    [(10 * GIB, True, 11 * GIB), (8 * GIB, False, 14 * GIB), (GIB, True, 1280 * MIB)],
)
def test_a_margin_stays_free_beside_the_copy(size, on_gpu, needed):
    assert needed_for_copy(size, on_gpu) == needed


def blocks(checkpointer, folder, free, mib=128, device="cpu"):
    """Whether the save made no copy. Either way, it must hold the state as it was at the call."""
    own = torch.full((mib * MIB,), 7, dtype=torch.uint8, device=device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "free_by_pool", lambda: free)
        future = checkpointer.start_save({"own": own}, folder, per_rank=["own"])
    own.zero_()
    future.result()
    load({"own": own}, folder, gds="Ignored")
    assert own.eq(7).all()
    return checkpointer._router._snapshot is None


@pytest.fixture
def blocks_with(tmp_path):
    numbers = itertools.count()
    with Checkpointer(gds="Ignored") as checkpointer:
        yield lambda free, **options: blocks(
            checkpointer, tmp_path / str(next(numbers)), {"pod": free}, **options
        )


def test_saves_block_with_one_warning_until_there_is_room(blocks_with, caplog, device):
    frees = [TOO_LITTLE_FOR_128, 0, ENOUGH_FOR_128, 0]
    assert [blocks_with(free, device=device) for free in frees] == [True, True, False, False]
    [warning] = caplog.messages
    assert "needs 0.38 GiB of free host memory, and it has 0.37 GiB" in warning


def test_a_copy_that_grows_counts_the_memory_that_it_gives_up(blocks_with):
    assert not blocks_with(0, mib=100), "a blocking save's buffers would take as much"
    assert not blocks_with(ENOUGH_FOR_128 - 100 * MIB)
    assert blocks_with(ENOUGH_FOR_128 - 128 * MIB, mib=140)


def test_a_system_that_does_not_say_is_taken_to_have_room(tmp_path):
    with Checkpointer() as checkpointer:
        assert not blocks(checkpointer, tmp_path / "c", {})


def test_a_copy_on_the_gpu_needs_no_room_on_the_host(monkeypatch, tmp_path):
    pretend_the_cpu_is_a_gpu(monkeypatch.setattr)
    monkeypatch.setattr(cuda, "spare_memory", lambda _: 60 * GIB)
    monkeypatch.setattr(cuda, "held_memory", lambda _: GIB)
    monkeypatch.setattr(memory, "free_by_pool", lambda: {"pod": 0})
    model = torch.nn.Linear(8192, 4096)
    model(torch.ones(8192)).sum().backward()
    with Checkpointer(gds="Ignored") as checkpointer:
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        checkpointer.start_save(state, tmp_path / "c").result()
        assert checkpointer._router._snapshot is not None


def on_two_nodes(folder):
    with Checkpointer() as checkpointer:
        node = "crowded" if dist.get_rank() else "alone"
        return blocks(checkpointer, folder, {node: 2 * TOO_LITTLE_FOR_128})


def test_only_ranks_that_lack_room_block_and_all_commit(tmp_path):
    assert run_ranks(3, on_two_nodes, tmp_path / "c") == [False, True, True]


def through_kvikio(kvikio, folder):
    activate(*kvikio)
    os.environ["DRAWBAR_CHECKPOINT_IO"] = "kvikio"
    with Checkpointer() as checkpointer:
        return blocks(checkpointer, folder, {"pod": 0}), load({}, folder).manifest.io


def test_a_save_that_blocks_keeps_its_path_to_the_disk(kvikio, tmp_path):
    assert run_ranks(1, through_kvikio, kvikio, tmp_path / "c") == [(True, "kvikio")]


def peak_with_no_room(folder):
    memory.free_by_pool = lambda: {"pod": 0}
    state = {"t": torch.ones(64 * MIB)}
    with Checkpointer() as checkpointer:
        return peak_of(lambda: checkpointer.start_save(state, folder).result()).host


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_save_that_blocks_takes_only_its_buffers(tmp_path):
    [peak] = run_ranks(1, peak_with_no_room, tmp_path / "c")
    assert peak < 128 * MIB


def test_the_failure_of_a_save_that_blocks_comes_through_the_future(monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(memory, "free_by_pool", lambda: {"pod": 0})
    monkeypatch.setattr(os, "pwritev", refuse)
    with Checkpointer() as checkpointer:
        future = checkpointer.start_save({"t": torch.ones(32 * MIB)}, tmp_path / "c")
        assert isinstance(future.exception(), StorageError)
