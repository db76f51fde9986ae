"""A background save whose copy would not fit in the host's memory blocks instead."""

import itertools
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from benchmarks.checkpoint_costs import peak_of
from drawbar import memory
from drawbar.checkpoint import Checkpointer, StorageError, cuda, load, read_manifest
from drawbar.checkpoint.buffers import DeviceBuffer, HostBuffer
from drawbar.checkpoint.room import Demand, rooms
from tests.checkpoint.kvikio_library import activate
from tests.checkpoint.pretended_gpu import pretend_posix_mode_is_gds, pretend_the_cpu_is_a_gpu
from tests.ranks import run_ranks

MIB, GIB = 1 << 20, 1 << 30
RESERVE = 256 * MIB
ENOUGH_FOR_128, TOO_LITTLE_FOR_128 = RESERVE + 142 * MIB, RESERVE + 140 * MIB


def test_ranks_share_each_pool_and_have_what_the_tightest_leaves():
    node, pod = {"node": RESERVE + 90}, {"pod": RESERVE + 40}
    pools = [node | pod, node | pod, node, {"node 2": RESERVE + 70}, {}]
    assert rooms([Demand(each, holds=5, gradients=0) for each in pools]) == [20, 20, 30, 70, None]


def test_the_next_step_is_served_first_and_then_each_rank_by_its_size():
    pod = {"pod": RESERVE + 100}
    assert rooms([Demand(pod, 3, 10), Demand(pod, 1, 0), Demand(pod, 0, 0)]) == [60, 20, 0]
    assert rooms([Demand(pod, 1, 60)]) == [-20]
    assert rooms([Demand(pod, 0, 0)]) == [0]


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
    return checkpointer._router.snapshots.kept is None


@pytest.fixture
def blocks_with(tmp_path):
    numbers = itertools.count()
    with Checkpointer(gds="Ignored") as checkpointer:
        yield lambda free, **options: blocks(
            checkpointer, tmp_path / str(next(numbers)), {"pod": free}, **options
        )


def test_saves_block_with_one_warning_until_there_is_room(blocks_with, caplog, device):
    frees = [0, TOO_LITTLE_FOR_128, ENOUGH_FOR_128, 0]
    assert [blocks_with(free, device=device) for free in frees] == [True, True, False, False]
    [warning] = caplog.messages
    assert "needs 0.39 GiB more host memory" in warning


def test_a_copy_that_grows_counts_the_memory_that_it_gives_up(blocks_with):
    assert not blocks_with(0, mib=100), "a blocking save's buffers would take as much"
    assert not blocks_with(ENOUGH_FOR_128 - 100 * MIB)
    assert blocks_with(ENOUGH_FOR_128 - 128 * MIB, mib=140)


def test_a_system_that_does_not_say_is_taken_to_have_room(tmp_path):
    with Checkpointer() as checkpointer:
        assert not blocks(checkpointer, tmp_path / "c", {})


@pytest.fixture
def place_of_copy(monkeypatch, tmp_path):
    numbers = itertools.count()

    def place_of_copy(model, free):
        monkeypatch.setattr(memory, "free_by_pool", lambda: {"pod": free})
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        checkpointer.start_save(state, tmp_path / str(next(numbers))).result()
        return {DeviceBuffer: "gpu", HostBuffer: "host"}.get(type(checkpointer._router.snapshots.kept))

    with Checkpointer(gds="Ignored") as checkpointer:
        yield place_of_copy


def with_gradients(mib=128):
    model = torch.nn.Linear(8192, mib * 32)
    model(torch.ones(8192)).sum().backward()
    return model


@pytest.mark.parametrize(
    ("prepare", "free", "place"),
    [
        (lambda model: None, ENOUGH_FOR_128, "host"),
        (lambda model: model.requires_grad_(False).zero_grad(), ENOUGH_FOR_128, "host"),
        (lambda model: model.zero_grad(), TOO_LITTLE_FOR_128 + 256 * MIB, None),
        (lambda model: model.zero_grad(), ENOUGH_FOR_128 + 256 * MIB, "host"),
    ],
)
def test_room_is_kept_for_gradients_that_are_yet_to_come(place_of_copy, prepare, free, place):
    prepare(model := with_gradients())
    assert place_of_copy(model, free) == place


@pytest.mark.parametrize(
    ("spare", "free", "mib", "place"),
    [
        (3 * GIB, 0, 128, "gpu"),
        (3 * GIB, ENOUGH_FOR_128, 128, "host"),
        (GIB, TOO_LITTLE_FOR_128, 128, None),
        (3 * GIB, ENOUGH_FOR_128, 140, None),
    ],
)
def test_a_copy_stays_on_a_gpu_that_fills_up_if_the_host_has_no_room(
    monkeypatch, place_of_copy, spare, free, mib, place
):
    pretend_the_cpu_is_a_gpu(monkeypatch.setattr)
    monkeypatch.setattr(cuda, "held_memory", lambda _: 20 * GIB)
    monkeypatch.setattr(cuda, "spare_memory", lambda _: 60 * GIB)
    assert place_of_copy(with_gradients(), free=0) == "gpu"
    monkeypatch.setattr(cuda, "spare_memory", lambda _: spare)
    assert place_of_copy(with_gradients(mib), free) == place


def copies_a_sharded_weight(folder, mesh_device, free):
    """Offload leaves a DTensor's memory on the CPU and its mesh on the GPU, for which meta stands in."""
    mesh = init_device_mesh("cpu", (1,))
    weight = torch.nn.Parameter(DTensor.from_local(torch.ones(32 * MIB), mesh, [Shard(0)]))
    state = {"weight": weight, "optimizer": torch.optim.SGD([weight])}
    with pytest.MonkeyPatch.context() as patch, Checkpointer(gds="Ignored") as checkpointer:
        patch.setattr(DeviceMesh, "device_type", mesh_device, raising=False)
        patch.setattr(memory, "free_by_pool", lambda: {"pod": free})
        checkpointer.start_save(state, folder).result()
        return not checkpointer.memory_lacking


def copies_by_mesh_and_room(folder):
    cases = [("meta", ENOUGH_FOR_128), ("meta", TOO_LITTLE_FOR_128), ("cpu", ENOUGH_FOR_128)]
    return [
        copies_a_sharded_weight(folder / str(number), device, free + 128 * MIB)
        for number, (device, free) in enumerate(cases)
    ]


def test_offloaded_weights_keep_room_for_their_gradients_and_none_for_activations(tmp_path):
    assert run_ranks(1, copies_by_mesh_and_room, tmp_path) == [[True, False, False]]


def on_two_nodes(folder):
    with Checkpointer() as checkpointer:
        node = "crowded" if dist.get_rank() else "alone"
        return blocks(checkpointer, folder, {node: RESERVE + 280 * MIB})


def test_only_ranks_that_lack_room_block_and_all_commit(tmp_path):
    assert run_ranks(3, on_two_nodes, tmp_path / "c") == [False, True, True]


def through_gds(kvikio, folder, mode):
    activate(*kvikio)
    patch = pytest.MonkeyPatch().setattr
    pretend_posix_mode_is_gds(patch)
    patch(cuda, "spare_memory", lambda _: 0)
    with Checkpointer(gds=mode) as checkpointer:
        blocked = blocks(checkpointer, folder, {"pod": 0})
        return blocked, read_manifest(folder).io == "gds", checkpointer.memory_lacking


@pytest.mark.parametrize("mode", ["Required", "Preferred"])
def test_with_no_room_anywhere_only_required_gds_takes_gpu_memory_for_its_buffers(kvikio, tmp_path, mode):
    lacking = "2.13 GiB more GPU memory" if mode == "Required" else "0.39 GiB more host memory"
    assert run_ranks(1, through_gds, kvikio, tmp_path / "c", mode) == [(True, mode == "Required", lacking)]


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
