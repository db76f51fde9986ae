"""Checkpoints of many files: a framework's own, or the shards of many ranks."""

import logging
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict_saver import AsyncSaveResponse

from drawbar import durable
from drawbar.checkpoint import Checkpointer, Damaged, StorageError, disk, verify
from drawbar.checkpoint.checksums import XXH3, checksums
from drawbar.checkpoint.lanes import CHUNK, LANES, Meter, in_lanes
from drawbar.checkpoint.open_files import OpenFiles
from drawbar.checkpoint.verification import seal_files
from tests.ranks import run_ranks

PATIENCE = 30
SIZES = [0, 1, 2 * CHUNK + 5, 4096, 0, CHUNK, *range(5000, 5040)]


@pytest.fixture(scope="module")
def contents():
    return {f"part-{n}": random.Random(n).randbytes(size) for n, size in enumerate(SIZES)}


def save_files(path, contents):
    def write(folder):
        for name, content in contents.items():
            (folder / name).write_bytes(content)

    Checkpointer().save({}, path, write_files=write)
    return path


def test_each_file_is_synced_once_and_gets_its_own_checksums(tmp_path, contents, monkeypatch):
    synced, sync = [], durable.sync
    monkeypatch.setattr(durable, "sync", lambda path: (synced.append(path.name), sync(path)))
    files = verify(save_files(tmp_path / "c", contents)).files
    for name, content in contents.items():
        assert files[f"files/{name}"] == (len(content), XXH3, checksums(memoryview(content), XXH3))
        assert synced.count(name) == 1


@pytest.mark.parametrize("name", ["part-1", "part-2", "part-45"])
def test_damage_at_the_end_of_any_file_is_named_and_leaves_none_open(tmp_path, contents, name):
    path = save_files(tmp_path / "c", contents)
    (path / "files" / name).write_bytes(contents[name][:-1] + bytes([contents[name][-1] ^ 1]))
    with pytest.raises(Damaged, match=f"{name} fails its checksum"):
        verify(path)
    assert not [link for link in Path("/proc/self/fd").iterdir() if path in link.resolve().parents]


def test_a_file_that_fails_to_sync_fails_the_save(tmp_path, contents, monkeypatch):
    def sync(path):
        if path.name == "part-4":
            raise OSError("the server is gone")

    monkeypatch.setattr(durable, "sync", sync)
    with pytest.raises(StorageError, match="the server is gone"):
        save_files(tmp_path / "c", contents)
    assert not (tmp_path / "c/manifest.json").exists()


def test_small_files_are_synced_and_read_side_by_side(tmp_path, monkeypatch):
    names, together, read = list("abcdefgh"), threading.Barrier(LANES, timeout=PATIENCE), disk.File.read
    for name in names:
        (tmp_path / name).write_text(name)
    monkeypatch.setattr(durable, "sync", lambda _: together.wait())
    monkeypatch.setattr(disk.File, "read", lambda *arguments: (together.wait(), read(*arguments)))
    assert list(seal_files(tmp_path, names, meter := Meter())) == names
    assert meter.total == len(names)


def test_a_file_is_opened_once_and_closed_after_its_last_transfer():
    opens, held, most = [], set(), []

    class Source:
        def read(self, memory, size, offset):
            most.append(len(held))

    @contextmanager
    def opened(key):
        opens.append(key)
        held.add(key)
        yield Source()
        held.remove(key)

    transfers = [key for key in range(500) for _ in range(1 + key % 7)]
    with closing(OpenFiles(transfers, opened)) as files:
        in_lanes(transfers, lambda _, share: [files.read(key, None, 0, 0) for key in share])
        assert not held
    assert sorted(opens) == list(range(500))
    assert 1 <= min(most) <= max(most) <= LANES + 1


@pytest.mark.parametrize("wrap", [lambda future: future, lambda future: AsyncSaveResponse(None, future)])
def test_a_framework_that_writes_in_the_background_is_waited_for(tmp_path, wrap):
    def write(path):
        time.sleep(0.1)
        path.write_text("late")

    with ThreadPoolExecutor() as pool:
        Checkpointer().save({}, tmp_path / "c", write_files=lambda at: wrap(pool.submit(write, at / "a")))
        assert verify(tmp_path / "c").files["files/a"].size == 4
        with pytest.raises(StorageError, match="No such file"):
            Checkpointer().save(
                {}, tmp_path / "d", write_files=lambda at: wrap(pool.submit(write, at / "a/b"))
            )


def test_a_framework_that_writes_nothing_gets_a_warning(tmp_path, caplog):
    save_files(tmp_path / "c", {"a": b""})
    assert not caplog.text
    save_files(tmp_path / "d", {})
    assert "wrote no file" in caplog.text


def fail_while_the_other_waits(folder):
    def call(path):
        if dist.get_rank() == 0:
            (path / "absent").read_text()
        while not (folder / "logged").exists():  # as in the framework's barrier
            time.sleep(0.01)

    handler = logging.Handler()
    handler.emit = lambda record: (folder / "logged").write_text(handler.format(record))
    save_files(folder / "c", {f"part-{dist.get_rank()}": b""})
    logging.getLogger("drawbar").addHandler(handler)
    with pytest.raises(StorageError):
        if folder.name == "save":
            Checkpointer().save({}, folder / "d", write_files=call)
        else:
            Checkpointer().load({}, folder / "c", read_files=call)


@pytest.mark.parametrize("way", ["save", "load"])
def test_a_frameworks_error_is_logged_before_the_other_ranks_return(tmp_path, way):
    (folder := tmp_path / way).mkdir()
    run_ranks(2, fail_while_the_other_waits, folder, timeout=PATIENCE)
    assert "FileNotFoundError" in (folder / "logged").read_text()
