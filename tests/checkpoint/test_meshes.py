"""Ranks whose tensors lie on several device meshes."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from drawbar.checkpoint import UnsupportedState, async_save, load, read_manifest, save
from tests.checkpoint.states import frozen
from tests.ranks import run_ranks


def on_two_meshes(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data"))
    stage = mesh["stage"].get_local_rank()

    def layers(seed, count=1):
        torch.manual_seed(seed)
        return fully_shard(nn.Sequential(*(nn.Linear(3, 3) for _ in range(count))), mesh=mesh["data"])

    def comes_back(key, seed):
        save({key: layers(seed)}, folder / "c")
        load({key: (fresh := layers(9))}, folder / "c")
        assert frozen(fresh.state_dict()) == frozen(layers(seed).state_dict())

    comes_back("model", 0)
    assert read_manifest(folder / "c").differing == []
    # The first goes by the plan that was kept from the replicas.
    for count in (1, 1 + stage):
        with pytest.raises(UnsupportedState, match=r"model\.0\.weight has other values .* its own keys"):
            async_save({"model": layers(stage, count)}, folder / "c").result()
    dist.barrier()
    assert len(list((folder / "c").iterdir())) == 5
    comes_back(f"model{stage}", stage)

    replica = layers(0)
    replica.register_buffer("mean", torch.full_like(replica[0].bias, stage))
    save({"model": replica}, folder / "c")
    load({"model": replica}, folder / "c")
    assert replica.mean.full_tensor().tolist() == [0, 0, 0]


def test_stages_under_one_name_are_refused_and_replicas_are_not(tmp_path):
    run_ranks(4, on_two_meshes, tmp_path)


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def resume_a_wrapped_optimizer(path):
    def build(seed):
        torch.manual_seed(seed)
        model = fully_shard(nn.Linear(3, 5), mesh=init_device_mesh("cpu", (2,)))
        return {"model": model, "optimizer": Wrapper(torch.optim.AdamW(model.parameters(), lr=1 + seed))}

    def step(model, optimizer):
        model(torch.ones(3)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return frozen(model.state_dict())

    step(**(state := build(0)))
    save(state, path)
    load(fresh := build(1), path)
    assert step(**fresh) == step(**state)


def test_a_fresh_wrapper_of_an_optimizer_gets_its_state_sharded(tmp_path):
    run_ranks(2, resume_a_wrapped_optimizer, tmp_path / "c")
