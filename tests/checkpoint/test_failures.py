"""Real kills, and saves that fail on some ranks only."""

import errno
import functools
import itertools
import os
import resource
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from drawbar.checkpoint import (
    Checkpointer,
    Damaged,
    RankLost,
    StateMismatch,
    StorageError,
    UnsupportedState,
    async_save,
    load,
    save,
    verify,
)
from drawbar.checkpoint.writer import ShardWriter
from tests.ranks import run_ranks, start_process

CHANGES = ("mkdir", "open", "pwritev", "ftruncate", "fsync", "rename", "replace", "unlink", "rmdir")


def numbered(step):
    return {"t": torch.full((600_000,), float(step)), "step": step}


def step_in(path):
    load(state := {}, path, alone=True)
    assert verify(path).step == state["step"] and state["t"].eq(state["step"]).all()
    return state["step"]


def before_each_change(act):
    """Calls `act(name, arguments)` before each call that can change the file system."""

    def call(name, real, *arguments, **options):
        if name != "open" or arguments[1] & os.O_CREAT:
            act(name, arguments)
        return real(*arguments, **options)

    for name in CHANGES:
        setattr(os, name, functools.partial(call, name, getattr(os, name)))
    sys.addaudithook(lambda event, args: event == "open" and args[1] == "x" and act(event, args))


def save_until(point, path, killed):
    counter = itertools.count()

    def act(name, arguments):
        if next(counter) == point:
            if killed:
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.EIO, "the disk broke")

    before_each_change(act)
    try:
        async_save(numbered(2), path, step=2).result()
    except StorageError:
        os._exit(3)


def shards_as_a_save_begins(state, path):
    """The disk needs room for these and for the new ones."""
    counts, write = [], ShardWriter.write

    def count_and_write(writer):
        counts.append(len(list(path.parent.rglob("*.safetensors"))))
        return write(writer)

    with mock.patch.object(ShardWriter, "write", count_and_write):
        save(state, path, step=state["step"])
    return counts[0]


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "I/O error"])
@pytest.mark.parametrize("earlier", [1, None], ids=["over a checkpoint", "in a new place"])
def test_a_save_cut_off_at_any_point_leaves_the_old_checkpoint_or_the_new(tmp_path, earlier, killed):
    found = []
    for point in itertools.count():
        path = tmp_path / str(point) / "c"
        path.parent.mkdir()
        if earlier:
            save(numbered(earlier), path, step=earlier)
        process = start_process(save_until, point, path, killed)
        process.join()
        found.append(step_in(path) if path.exists() else None)
        if process.exitcode == 0:
            break
        assert process.exitcode == (-signal.SIGKILL if killed else 3)
        assert shards_as_a_save_begins(numbered(3), path) == (1 if found[-1] else 0)
        assert step_in(path) == 3
        assert len(list(path.parent.rglob("*"))) == 3, "the next save clears away what was left"
    assert [step for step, _ in itertools.groupby(found)] == [earlier, 2]
    assert len(found) > 10


def syncs_and_renames(path):
    log = []

    def act(name, arguments):
        if name == "fsync":
            log.append(f"sync {Path(f'/proc/self/fd/{arguments[0]}').readlink().name}")
        elif name == "rename":
            log.append(f"rename {arguments[1].name}")

    before_each_change(act)
    Checkpointer().save(numbered(1), path, commit=lambda: log.append("commit"))
    return log


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_all_is_on_the_disk_before_the_commit_as_a_power_cut_needs(tmp_path):
    assert run_ranks(1, syncs_and_renames, tmp_path / "c")[0] == [
        "sync rank-00000.safetensors",
        "sync manifest.json.part",
        "rename manifest.json",
        "sync c",
        "commit",
    ]


def fail_on_one_rank(folder):
    rank, path = dist.get_rank(), folder / "c"
    save(numbered(1), path, step=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for culprit, background in itertools.product((0, 2), (False, True)):
        write = (lambda *arguments: async_save(*arguments).result()) if background else save
        if rank == culprit:
            resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
        with pytest.raises(StorageError, match=f"too large.*rank-0000{culprit}") as caught:
            write(numbered(2), path)
        assert caught.value.errno == errno.EFBIG
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        with pytest.raises(UnsupportedState, match="of type object"):
            write(numbered(2) | ({"bad": object()} if rank == culprit else {}), path)
        with pytest.raises(StateMismatch, match="t is float32"):
            load(numbered(0) | ({"t": torch.zeros(1)} if rank == culprit else {}), path)
    assert step_in(path) == 1
    dist.barrier()
    assert len(list(folder.rglob("*"))) == 5
    dist.barrier()

    save(numbered(3), path, step=3)
    assert step_in(path) == 3
    dist.barrier()
    if rank == 0:
        next(path.glob("rank-00002*")).unlink()
    dist.barrier()
    with pytest.raises(Damaged, match="is missing"):
        load(numbered(0), path)


def test_a_failure_on_one_rank_is_raised_on_all_and_the_next_save_works(tmp_path):
    run_ranks(3, fail_on_one_rank, tmp_path)


def die_in_a_save(folder, rank, victim):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=5)
    save(numbered(1), folder / "c", step=1)
    if rank == victim:
        before_each_change(lambda name, _: name == "fsync" and os.kill(os.getpid(), signal.SIGKILL))
    error = async_save(numbered(2), folder / "c", step=2).exception()
    (folder / f"{rank}.{type(error).__name__}").touch()
    # A survivor that left would wake the others by closing its connections.
    time.sleep(600)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_dies_in_a_save_leaves_none_waiting(tmp_path, victim):
    processes = [start_process(die_in_a_save, tmp_path, rank, victim) for rank in range(5)]
    try:
        deadline = time.monotonic() + 120
        while len(heard := list(tmp_path.glob(f"*.{RankLost.__name__}"))) < 4:
            assert time.monotonic() < deadline, heard
            time.sleep(0.02)
    finally:
        for process in processes:
            process.kill()
            process.join()
    assert step_in(tmp_path / "c") == 1


def test_a_file_system_that_refuses_direct_transfers_gets_buffered_ones(tmp_path, monkeypatch):
    # A real refusal: O_DIRECT takes no memory at an odd address.
    monkeypatch.setattr(
        "drawbar.checkpoint.disk.allocate", lambda size: memoryview(bytearray(size + 4100))[4:]
    )
    with Checkpointer() as checkpointer:
        assert checkpointer.save(numbered(1), tmp_path / "c", step=1).io == "buffered"
        assert checkpointer.load(numbered(0), tmp_path / "c").io == "buffered"
    assert step_in(tmp_path / "c") == 1


def test_a_save_overwrites_nothing_that_is_not_a_checkpoint(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    for path in (tmp_path, tmp_path / "manifest.json"):
        with pytest.raises(StorageError, match=r"is not Drawbar's|is a file"):
            save(numbered(1), path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]
