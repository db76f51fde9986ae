"""Several ranks. Each set of ranks runs many cases, as starting one is the slow part."""

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from drawbar.checkpoint import (
    Checkpointer,
    StateMismatch,
    UnsupportedState,
    async_save,
    load,
    read_manifest,
    read_per_rank,
    save,
    verify,
)
from drawbar.checkpoint.collect import collect
from tests.checkpoint.states import Box, Net, frozen, train, training_state
from tests.ranks import run_ranks

MIB = 1 << 20


def build(sharding, seed, optimizer=torch.optim.AdamW):
    model, world = Net(seed), dist.get_world_size()
    if sharding == "ddp":
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    else:
        shape, names = (
            ((2, world // 2), ("copy", "shard")) if sharding == "hybrid" else ((world,), ("shard",))
        )
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        fully_shard(model.module, mesh=mesh)
        fully_shard(model, mesh=mesh)
    return {"model": model, "optimizer": optimizer(model.parameters(), lr=0.1 + seed)}


def matrix():
    return torch.arange(1201 * 3 * 1003, dtype=torch.float32).view(1201, 3, 1003)


def placed(tensor, *placements):
    shape = (dist.get_world_size(),) if len(placements) == 1 else (2, 2)
    return distribute_tensor(tensor, init_device_mesh("cpu", shape), placements, src_data_rank=None)


def save_everything(folder, shardings):
    expected = {}
    for sharding in shardings:
        state = build(sharding, 0)
        train(*state.values(), 2)
        with torch.no_grad():
            state["model"](torch.tensor([1]))
        async_save(state, folder / sharding, overlap=True).result()
        expected[sharding] = training_state(*state.values())
    save({"rows": placed(matrix(), Shard(0)), "columns": placed(matrix(), Shard(2))}, folder / "matrix")
    return expected


def load_everything(folder, saved, shardings):
    found = {}
    for source in saved:
        for sharding in shardings:
            state = build(sharding, 1)
            load(state, folder / source)
            found[source, sharding] = training_state(*state.values())
            train(*state.values(), 1)
    layouts = [(Shard(0),), (Shard(1),), (Shard(2),), (Replicate(),)]
    if dist.get_world_size() == 4:
        layouts += [(Shard(0), Shard(2)), (Shard(0), Shard(0)), (Replicate(), Shard(2))]
    for layout in layouts:
        state = {name: placed(torch.zeros_like(matrix()), *layout) for name in ("rows", "columns")}
        load(state, folder / "matrix")
        for tensor in state.values():
            assert torch.equal(tensor.to_local(), placed(matrix(), *layout).to_local()), layout
    return found


@pytest.fixture(scope="module")
def from_three(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    return folder, run_ranks(3, save_everything, folder, ["ddp", "fsdp"])[0]


@pytest.mark.parametrize("world", [1, 2, 4])
def test_saves_from_three_ranks_load_at_any_size_and_sharding(from_three, world):
    folder, expected = from_three
    shardings = ["ddp", "fsdp", "hybrid"][: 3 if world == 4 else 2]
    for found in run_ranks(world, load_everything, folder, list(expected), shardings):
        assert found == {
            (source, sharding): expected[source] for source in expected for sharding in shardings
        }


def test_a_hybrid_save_loads_on_three_ranks_and_with_no_process_group(tmp_path):
    expected = run_ranks(4, save_everything, tmp_path, ["hybrid"])[0]["hybrid"]
    for found in run_ranks(3, load_everything, tmp_path, ["hybrid"], ["fsdp"]):
        assert found["hybrid", "fsdp"] == expected
    model = Net(1)
    optimizer = torch.optim.AdamW(model.parameters())
    load({"model": model, "optimizer": optimizer}, tmp_path / "hybrid")
    assert training_state(model, optimizer) == expected


def test_every_shard_opens_with_safetensors_and_holds_the_pieces_that_the_manifest_names(from_three):
    folder = from_three[0]
    for name in ("ddp", "fsdp", "matrix"):
        manifest = verify(folder / name)
        for tensor, record in manifest.tensors.items():
            for rank, box in record.pieces:
                with safe_open(folder / name / manifest.shards[rank], "pt") as shard:
                    piece = shard.get_tensor(tensor)
                assert piece.shape == box.size
                assert name != "matrix" or torch.equal(piece, matrix()[box.slices()])


def resume_exactly(folder):
    for sharding in ("ddp", "fsdp"):
        for optimizer in (torch.optim.AdamW, torch.optim.NAdam):
            state, fresh = build(sharding, 0, optimizer), build(sharding, 1, optimizer)
            train(*state.values(), 2)
            future = async_save(state, folder / "c", overlap=True)
            train(*state.values(), 2, first=2)
            future.result()
            load(fresh, folder / "c")
            train(*fresh.values(), 2, first=2)
            assert training_state(*fresh.values()) == training_state(*state.values())


def test_training_through_a_background_save_and_resuming_from_it_agree(tmp_path):
    run_ranks(3, resume_exactly, tmp_path)


def share_the_work(folder):
    torch.manual_seed(0)
    replicated = {"huge": torch.randn(3000, 1024), "small": [torch.randn(100_000) for _ in range(9)]}
    save(replicated, folder / "replicated")
    again = {}
    load(again, folder / "replicated")
    assert frozen(again) == frozen(replicated)

    sharded = {"t": placed(torch.ones(12 * MIB), Shard(0))}
    save(sharded, folder / "sharded")
    return load(sharded, folder / "sharded").bytes


def test_replicas_are_written_once_in_even_shares_and_a_rank_reads_only_its_part(tmp_path):
    read = run_ranks(3, share_the_work, tmp_path)
    sizes = [file.size for file in read_manifest(tmp_path / "replicated").files.values()]
    assert sum(sizes) < 1.01 * 4 * (3000 * 1024 + 900_000)
    assert max(sizes) < 1.1 * min(sizes)
    assert all(16 * MIB <= count <= 18 * MIB for count in read)


def resume_with_step_counts(path):
    weights = nn.ParameterList(placed(torch.ones(MIB // 2), Shard(0)) for _ in range(24))
    optimizer = torch.optim.AdamW(weights.parameters())
    for weight in weights:
        weight.grad = weight.detach()
    optimizer.step()
    save(state := {"model": weights, "optimizer": optimizer}, path)
    return load(state, path).bytes


def test_an_optimizers_step_counts_do_not_make_a_rank_read_the_other_shards(tmp_path):
    # Beyond its 36 MiB: the block of its own header, and the block of rank 0's header and counts, twice.
    assert all(36 * MIB < count < 40 * MIB for count in run_ranks(4, resume_with_step_counts, tmp_path / "c"))


def personal_state(rank):
    torch.manual_seed(rank)
    norm = nn.BatchNorm1d(2)
    norm(torch.randn(4, 2))
    return {
        "loader": Box({"position": rank, "order": torch.randperm(3 + rank)}),
        "rng": torch.get_rng_state(),
        "undeclared": {"loss": rank / 2, "same": torch.ones(2), "big": torch.randn(MIB // 2)},
        "norm": norm,
        "same": 5,
        **({"stage": torch.ones(2)} if rank == 1 else {}),
    }


def view_of(state):
    return frozen({k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()})


def keep_what_differs(folder):
    rank = dist.get_rank()
    with Checkpointer() as checkpointer:
        checkpointer.save(personal_state(0), folder / "alike", per_rank=["loader", "rng"])
        checkpointer.save(personal_state(rank), folder / "c", per_rank=["loader", "rng"])
        state = personal_state(7) | ({"stage": torch.zeros(2)} if rank == 1 else {})
        loaded = checkpointer.load(state, folder / "c")
    assert view_of(state) == view_of(personal_state(rank))
    assert loaded.skipped == loaded.from_rank_zero == ()


def test_each_rank_gets_back_its_own_values_and_another_world_size_is_told(tmp_path, caplog):
    run_ranks(3, keep_what_differs, tmp_path)
    assert read_manifest(tmp_path / "alike").differing == []

    state = personal_state(7) | {"stage": torch.zeros(2)}
    loaded = Checkpointer().load(state, tmp_path / "c")
    assert loaded.skipped == ("loader", "rng")
    assert loaded.from_rank_zero == ("undeclared", "norm", "stage")
    assert "differed between the 3 ranks" in caplog.text
    untouched = {key: personal_state(7)[key] for key in loaded.skipped}
    assert view_of(state) == view_of(personal_state(0) | untouched | {"stage": torch.ones(2)})

    loaders = [personal_state(rank)["loader"].state_dict() for rank in range(3)]
    assert frozen(read_per_rank(tmp_path / "c", "loader")) == frozen(loaders)
    assert frozen(read_per_rank(tmp_path / "c", "loader", iter([2, 0]))) == frozen([loaders[2], loaders[0]])
    for unknown in (-1, 3):
        with pytest.raises(StateMismatch, match=f"saved by 3 ranks, and has no rank {unknown}"):
            read_per_rank(tmp_path / "c", "loader", [unknown])
    with pytest.raises(StateMismatch, match="loader, rng was saved for each of 3 ranks"):
        load(state, tmp_path / "c")


def keep_apart_what_only_looks_alike(folder):
    """Ranks 1 and 2 offer the same fingerprints as rank 0, under other names. Ranks 3 and 4 differ alike."""
    names, values = [("ab", (1, 2)), ("ba", (1, 2)), ("ba", (1, 2)), ("ab", (1, 3)), ("ab", (1, 3))][
        dist.get_rank()
    ]
    state = {name: torch.tensor(value) for name, value in zip(names, values, strict=True)}
    with Checkpointer() as checkpointer:
        checkpointer.save({name: torch.tensor(0) for name in names}, folder / "alike")
        checkpointer.save(state, folder / "c")
        checkpointer.load(again := {name: torch.tensor(0) for name in names}, folder / "c")
    assert frozen(again) == frozen(state)


def test_ranks_stand_for_each_other_only_if_names_and_values_are_alike(tmp_path):
    run_ranks(5, keep_apart_what_only_looks_alike, tmp_path)


def stage(rank, seed):
    torch.manual_seed(seed)
    return nn.ModuleDict({f"layer{rank}": nn.Linear(2, 2)})


def odd_layouts(folder):
    rank = dist.get_rank()
    save({"model": stage(rank, rank)}, folder / "pipeline")
    load({"model": (mine := stage(rank, 9))}, folder / "pipeline")
    assert frozen(mine.state_dict()) == frozen(stage(rank, rank).state_dict())

    if rank == 1:
        save({"t": torch.ones(1)}, folder / "alone", alone=True)
    mesh = init_device_mesh("cpu", (2,))
    with pytest.raises(UnsupportedState, match="partial sum"):
        save({"t": DTensor.from_local(torch.ones(2), mesh, [Partial()])}, folder / "partial")
    with pytest.raises(UnsupportedState, match="do not make it whole"):
        save({"t": placed(torch.ones(4), Shard(0))}, folder / f"half{rank}", alone=True)

    weight = nn.Parameter(placed(torch.ones(5, 3), Shard(0)))
    factors = {
        "row": placed(torch.arange(5.0).view(5, 1), Shard(0)),
        "col": placed(torch.ones(1, 3), Replicate()),
    }
    optimizer, fresh = torch.optim.SGD([weight]), torch.optim.SGD([weight])
    optimizer.state[weight] = factors
    save({"optimizer": optimizer, "empty": placed(torch.ones(0, 3), Shard(1))}, folder / "factored")
    load({"optimizer": fresh, "empty": placed(torch.ones(0, 3), Shard(0))}, folder / "factored")
    assert frozen(fresh.state[weight]) == frozen(factors)
    assert [t.placements for t in fresh.state[weight].values()] == [(Shard(0),), (Replicate(),)]


def test_pipeline_stages_factored_state_and_saves_by_one_rank_alone(tmp_path):
    run_ranks(2, odd_layouts, tmp_path)
    whole = nn.ModuleDict({**stage(0, 9), **stage(1, 9)})
    load({"model": whole}, tmp_path / "pipeline")
    assert frozen(whole.state_dict()) == frozen(nn.ModuleDict({**stage(0, 0), **stage(1, 1)}).state_dict())
    assert read_manifest(tmp_path / "alone").world_size == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alone", "factored", "pipeline"]


def layers(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 10), nn.Linear(10, 7))


def with_tensor_parallelism(path):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model, fresh = layers(0), layers(1)
    for each in (model, fresh):
        parallelize_module(each, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        fully_shard(each, mesh=mesh["data"])
    save({"model": model}, path)
    load({"model": fresh}, path)
    assert frozen(fresh.state_dict()) == frozen(layers(0).state_dict())


def test_fsdp2_over_tensor_parallelism_loads_as_it_was_and_whole(tmp_path):
    run_ranks(4, with_tensor_parallelism, tmp_path / "c")
    load({"model": (whole := layers(1))}, tmp_path / "c")
    assert frozen(whole.state_dict()) == frozen(layers(0).state_dict())


def reshard_on(device, path):
    if device == "cuda":
        # Otherwise the mesh gives each rank a GPU of its own, and there may be only one.
        torch.cuda.init()
    mesh, whole = init_device_mesh(device, (2,)), torch.arange(35.0, dtype=torch.bfloat16).view(5, 7)
    rows, columns, expected = (
        distribute_tensor(tensor, mesh, [Shard(dim)], src_data_rank=None)
        for tensor, dim in ((whole, 0), (torch.zeros_like(whole), 1), (whole, 1))
    )
    async_save({"t": rows}, path).result()
    load({"t": columns}, path)
    assert torch.equal(columns.to_local(), expected.to_local())


def test_bfloat16_shards_change_dimension_on_the_device(tmp_path, device):
    run_ranks(2, reshard_on, device, tmp_path / "c")


def resume_offloaded(path):
    def offloaded(seed):
        model = layers(seed)
        for unit in (*model, model):
            fully_shard(unit, mesh=mesh, offload_policy=CPUOffloadPolicy())
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.1)}

    def after_two_steps(model, optimizer):
        for _ in range(2):
            model(torch.ones(3, 6, device="cuda")).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return frozen([weight.to_local() for weight in model.parameters()])

    torch.cuda.init()
    mesh = init_device_mesh("cuda", (2,))
    state, fresh = offloaded(0), offloaded(1)
    found = collect(state, ())
    assert (found.coming_gradients, found.offloaded_gradients > 0) == (0, True)
    after_two_steps(**state)
    future = async_save(state, path, overlap=True)
    expected = after_two_steps(**state)
    future.result()
    load(fresh, path)
    assert after_two_steps(**fresh) == expected


@pytest.mark.gpu
def test_weights_that_fsdp2_offloads_to_the_host_resume_exactly(tmp_path):
    run_ranks(2, resume_offloaded, tmp_path / "c", nccl=True)
