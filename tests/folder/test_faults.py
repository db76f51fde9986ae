"""Real kills and a really full disk, under a real `Run`."""

import contextlib
import errno
import gc
import itertools
import os
import re
import resource
import shutil
import signal
import stat
import subprocess
import sys
import threading

import pytest
import torch

import drawbar
from drawbar import checkpoint
from drawbar.folder import committed_steps, step_name
from tests.descriptors import open_descriptors
from tests.ranks import run_ranks, start_process
from tests.run.support import Agent, checkpointing, rank, until


class Count:
    def __init__(self):
        self.value = torch.zeros(32768)  # more than a folder keeps in reserve

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"].clone()


def attempt(root, steps, **settings):
    count = Count()
    with Agent(checkpointing(root, every_steps=1, **settings)), drawbar.Run(count=count) as run:
        resumed = run.completed
        assert set(count.value.tolist()) == {resumed}
        for _ in run.steps(steps):
            count.value += 1
    return resumed


CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate"}


def attempt_killed_at(point, root, steps, settings):
    """Dies just before its `point`th change to the file system or sync of it."""
    counter = itertools.count()

    def reach(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (event in CHANGES or writes) and next(counter) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.dont_write_bytecode = True
    fsync = os.fsync
    os.fsync = lambda descriptor: (reach("os.rename", ()), fsync(descriptor))[1]
    sys.addaudithook(reach)
    attempt(root, steps, **settings)


def after_each_kill(tmp_path, steps, **settings):
    for point in itertools.count():
        root = shutil.copytree(tmp_path / "start", tmp_path / str(point))
        process = start_process(attempt_killed_at, point, root, steps, settings)
        process.join()
        if process.exitcode == 0:
            assert point > 20
            return
        assert process.exitcode == -signal.SIGKILL
        yield root


def test_a_kill_at_any_point_of_a_claim_save_or_prune_leaves_a_checkpoint_to_resume_from(tmp_path):
    attempt(tmp_path / "start", 1)
    seen = set()
    for root in after_each_kill(tmp_path, 2, keep_last=1):
        folder = root / "team/job"
        steps = committed_steps(folder)
        seen.add(tuple(steps))
        assert [checkpoint.verify(folder / step_name(step)).step for step in steps] == steps
        assert attempt(root, 3, keep_last=1) == steps[-1]
        assert {path.parent.name for path in folder.rglob("*.safetensors")} == {step_name(3)}
    assert seen == {(1,), (1, 2), (2,)}


def test_a_kill_at_any_point_of_a_rewind_loses_no_checkpoint(tmp_path):
    attempt(tmp_path / "start", 3)
    for root in after_each_kill(tmp_path, 1, rewind_to=1):
        assert attempt(root, 1, rewind_to=1) == 1
        aside = sorted((root / "team/job/set-aside").glob("*/"))
        assert [checkpoint.verify(path).step for path in aside] == [2, 3]


@pytest.fixture
def disk(tmp_path):
    """Yields a folder, and a context in which its disk is full."""
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", tmp_path]
    if os.geteuid() or not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        yield tmp_path, files_limited
        return

    @contextlib.contextmanager
    def filled():
        with pytest.raises(OSError, match="No space"):
            (tmp_path / "filler").write_bytes(bytes(3 << 20))
        yield
        (tmp_path / "filler").unlink()

    yield tmp_path, filled
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@contextlib.contextmanager
def files_limited():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_on_a_full_disk_training_goes_on_and_the_last_good_checkpoint_stays(disk):
    root, full = disk
    with Agent(checkpointing(root, every_steps=1, keep_last=1)) as agent, drawbar.Run(count=Count()) as run:
        run.step()
        until(lambda: agent.state.commit)
        with full():
            for step in (2, 3):
                run.step()
                until(lambda step=step: f"step {step} was not saved" in agent.state.save_error)
            assert "No space" in agent.state.save_error or "too large" in agent.state.save_error
            assert [path.parent.name for path in root.rglob("*.safetensors")] == [step_name(1)]
            checkpoint.verify(root / "team/job" / step_name(1))
        run.step()
    assert (agent.state.save_error, committed_steps(root / "team/job")) == ("", [4])


def rank_one_runs_out_of_room(root):
    with Agent(checkpointing(root, every_steps=1)) as agent, drawbar.Run(count=Count()) as run:
        run.step()
        until(lambda: agent.state.commit)
        with files_limited() if rank() == 1 else contextlib.nullcontext():
            run.step()
            error = until(lambda: agent.state.save_error)
        run.step()
    return error, agent.state.save_error


def test_a_background_save_that_fails_on_one_rank_is_known_to_all(tmp_path):
    for error, later in run_ranks(3, rank_one_runs_out_of_room, tmp_path):
        assert re.search("step 2 was not saved: .*too large", error)
        assert later == ""
    assert {path.parent.name for path in tmp_path.rglob("*.safetensors")} == {step_name(1), step_name(3)}


def test_a_job_resumes_on_a_full_disk_but_does_not_succeed_without_its_last_step(disk):
    root, full = disk
    attempt(root, 2)
    with full():
        for _ in range(3):
            assert attempt(root, 2) == 2
        with pytest.raises(checkpoint.CheckpointError, match="the last step was not saved"):
            attempt(root, 4)
    assert attempt(root, 4) == 2


def test_keeping_fewer_frees_a_full_disk(disk):
    root, full = disk
    attempt(root, 3)
    with full(), contextlib.suppress(checkpoint.CheckpointError):
        attempt(root, 4, keep_last=1)
    assert committed_steps(root / "team/job") == [3 if full is files_limited else 4]


def test_a_planned_stop_on_a_full_disk_says_that_its_step_is_lost(disk, capsys):
    root, full = disk
    with (
        pytest.raises(SystemExit),
        Agent(checkpointing(root)) as agent,
        drawbar.Run(count=Count()) as run,
        full(),
    ):
        agent.order(terminating=True)
        run.step()
    assert "stopped as planned at step 1, which was not saved" in capsys.readouterr().err


def growth_over_many_saves(root):
    def held():
        gc.collect()
        return len(gc.get_objects()), threading.active_count(), open_descriptors()

    with drawbar.Run(count=Count(), directory=root, every_steps=1) as run:
        list(run.steps(10))
        before = held()
        list(run.steps(50))
        return [after - earlier for earlier, after in zip(before, held(), strict=True)]


def test_background_saves_leave_no_objects_threads_or_files_behind(tmp_path):
    for objects, threads, files in run_ranks(2, growth_over_many_saves, tmp_path):
        assert objects < 40  # less than one a save
        assert max(threads, files) < 5


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP])
def test_a_file_system_that_cannot_sync_a_folder_still_holds_a_job(tmp_path, code):
    assert run_ranks(1, attempts_with_no_folder_sync, tmp_path, code) == [[0, 2]]


def attempts_with_no_folder_sync(root, code):
    sync = os.fsync

    def sync_only_files(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))
        sync(descriptor)

    os.fsync = sync_only_files
    return [attempt(root, 2), attempt(root, 3)]
