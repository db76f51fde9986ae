import fcntl
import os
import signal
import tempfile
import time

import pytest
import torch.distributed as dist

from drawbar import link
from drawbar.signs import timed
from drawbar.train.cache import cache_root, made_once
from drawbar_api import names, wire
from tests.ranks import run_ranks, start_process
from tests.train.support import no_locks


def _make_together(root):
    def make(folder):
        (root / f"maker-{os.getpid()}").touch()
        time.sleep(0.2)
        (folder / "file").write_text("whole")

    dist.barrier()
    return (made_once(root, "thing", 1, "making", make) / "file").read_text()


def test_one_rank_makes_a_folder_and_all_get_it_whole(tmp_path):
    assert run_ranks(3, _make_together, tmp_path) == ["whole"] * 3
    assert len(list(tmp_path.glob("maker-*"))) == 1


def test_making_is_timed_and_waiting_for_another_maker_is_not(tmp_path, monkeypatch):
    seen, flock = {}, fcntl.flock

    def note(stage):
        seen.setdefault(stage, link.current().state.timed)

    monkeypatch.setattr(fcntl, "flock", lambda *arguments: note("waiting") or flock(*arguments))
    with timed():
        made_once(tmp_path, "thing", 1, "making", lambda _: note("making"))
    note("afterwards")
    assert seen == {"waiting": False, "making": True, "afterwards": False}


def _die_half_way(root):
    def make(folder):
        (folder / "half").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    made_once(root, "thing", 1, "making", make)


def test_what_a_killed_maker_left_is_removed_and_never_used(tmp_path):
    start_process(_die_half_way, tmp_path).join()
    assert list(tmp_path.rglob("half"))

    def make(folder):
        assert not list(tmp_path.rglob("half")), "its room is needed now"
        (folder / "whole").touch()

    assert [path.name for path in made_once(tmp_path, "thing", 1, "making", make).iterdir()] == ["whole"]


def test_what_a_maker_on_another_node_left_goes_once_the_folder_is_made(tmp_path):
    start_process(_die_half_way, tmp_path).join()
    (draft,) = tmp_path.glob("*.draft-*")
    theirs = draft.rename(draft.with_suffix(".draft-elsewhere"))

    def make(folder):
        assert (theirs / "half").exists(), "its maker may be alive"
        (folder / "whole").touch()

    assert [path.name for path in made_once(tmp_path, "thing", 1, "making", make).iterdir()] == ["whole"]
    assert not list(tmp_path.glob("*.draft-*"))


def test_a_makers_error_is_raised_and_leaves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError):
        made_once(tmp_path, "thing", 1, "making", lambda _: 1 / 0)
    assert [path.suffix for path in tmp_path.iterdir()] == [".lock"]


def test_with_no_locks_the_first_to_finish_wins(tmp_path, monkeypatch):
    def overtaken(folder):
        made_once(tmp_path, "thing", 1, "making", lambda out: (out / "first").touch())
        (folder / "second").touch()

    monkeypatch.setattr("fcntl.flock", no_locks)
    assert [path.name for path in made_once(tmp_path, "thing", 1, "making", overtaken).iterdir()] == ["first"]


def test_the_cache_is_on_the_volume_if_there_is_one(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv(names.CHECKPOINT_DIR_ENV, raising=False)
    assert cache_root().parent == tmp_path
    monkeypatch.setenv(names.CHECKPOINT_DIR_ENV, str(tmp_path / "job"))
    assert cache_root() == tmp_path / "job/.drawbar-cache"
    volume = wire.Checkpointing(str(tmp_path), "job", "default/job", "uid", 0)
    monkeypatch.setattr(link.current(), "orders", link.Orders(volume))
    assert cache_root() == tmp_path / ".drawbar-cache"
