"""Whole jobs under `Run`, with each rank on a node of its own."""

import contextlib
import shutil

import pytest
import torch.distributed as dist

import drawbar
from drawbar import checkpoint, lookups
from drawbar.folder import committed_steps, step_name
from drawbar.run.settings import from_arguments
from tests.folder.test_faults import Count
from tests.nfs.volume import looked_up
from tests.ranks import run_ranks
from tests.run.support import Agent, Training, checkpointing, fsdp, rank, until

pytestmark = pytest.mark.nfs


def attempt(volume, first_node, steps, settings):
    root = volume.enter(first_node)
    training = Training(fsdp)
    orders = checkpointing(root, every_steps=2, keep_last=2, **settings)
    (root / orders.folder).exists()  # as a script may ask
    dist.barrier()
    with Agent(orders), drawbar.Run(**training.state) as run:
        resumed = run.completed
        for _ in run.steps(steps):
            training.step()
    return resumed, training.weights()


def test_a_job_moves_between_nodes_rewinds_and_ends_as_if_undisturbed(volume):
    def run(first_node, steps, **settings):
        first, *others = run_ranks(3, attempt, volume, first_node, steps, settings)
        assert others == [first, first]
        return first

    _, weights = run(0, 6, folder="undisturbed")
    assert run(0, 4)[0] == 0
    assert run(1, 4, rewind_to=2)[0] == 2
    assert run(2, 6, rewind_to=2) == (4, weights)
    assert committed_steps(volume.server / "team/job") == [4, 6]


def branch_from_a_new_checkpoint(volume):
    root = volume.enter()
    (root / "team/job").mkdir(parents=True, exist_ok=True)
    dist.barrier()
    looked_up(root, "team/job")
    assert not (root / "base").exists()
    dist.barrier()
    if rank() == 0:
        count = Count()
        count.value += 5
        checkpoint.save({"count": count}, volume.server / "base", step=5, alone=True)
    count = Count()
    with Agent(checkpointing(root, init_from="base")), drawbar.Run(count=count) as run:
        return run.completed, count.value.unique().tolist()


def test_a_job_starts_from_a_checkpoint_that_its_nodes_had_looked_for_too_early(volume):
    assert run_ranks(3, branch_from_a_new_checkpoint, volume) == [(5, [5])] * 3


def test_a_scripts_directory_may_be_a_link_that_another_node_has_moved_on(volume):
    for name in ("a", "b"):
        (volume.on(1) / name).mkdir()
        (volume.on(1) / "next").symlink_to(name)
        (volume.on(1) / "next").replace(volume.on(1) / "current")
        settings = from_arguments(volume.on(0) / "current", None, None, 1, None)
        assert settings.folder == name
        looked_up(volume.on(0), "current")


def with_a_frameworks_files(volume):
    root, found = volume.enter(), []

    def save(folder):
        (folder / f"rank-{rank()}").mkdir()
        dist.barrier()
        lookups.refresh(folder)
        for other in range(3):
            looked_up(folder, f"rank-{other}")
            assert not (folder / f"rank-{other}/shard").exists()
        dist.barrier()
        (folder / f"rank-{rank()}/shard").write_text(str(rank()) * (1 + rank()))

    def load(folder):
        found.extend((folder / f"rank-{other}/shard").read_text() for other in range(3))

    for _ in range(2):
        with Agent(checkpointing(root)), drawbar.Run(save=save, load=load) as run:
            list(run.steps(1))
    return found


def test_a_frameworks_files_from_all_nodes_are_sealed_and_handed_back(volume):
    assert run_ranks(3, with_a_frameworks_files, volume) == [["0", "11", "222"]] * 3


def through_a_full_disk(volume):
    root, filler = volume.enter(), volume.server / "filler"
    with Agent(checkpointing(root, every_steps=1)) as agent, drawbar.Run(count=Count()) as run:
        run.step()
        until(lambda: agent.state.commit)
        if rank() == 0:
            with contextlib.suppress(OSError):
                filler.write_bytes(bytes(shutil.disk_usage(volume.server).total))
        dist.barrier()
        run.step()
        error = until(lambda: agent.state.save_error)
        if rank() == 0:
            filler.unlink()
        dist.barrier()
        run.step()
    return error, agent.state.save_error


def test_a_full_server_fails_one_save_on_all_ranks_and_training_goes_on(volume):
    for error, later in run_ranks(3, through_a_full_disk, volume):
        assert "step 2 was not saved" in error and "No space" in error
        assert later == ""
    folder = volume.server / "team/job"
    assert {path.parent.name for path in folder.rglob("*.safetensors")} == {step_name(1), step_name(3)}
