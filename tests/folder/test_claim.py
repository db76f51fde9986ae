import errno
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from drawbar import FatalError
from drawbar.folder import Owner, claim, claiming, committed_steps, layout, mount, staging
from drawbar.folder.retention import to_prune


def job(attempt=1, name="team/a", uid="a-1", created=100):
    return Owner(name, uid, created, attempt)


@pytest.fixture
def take(tmp_path):
    taken = []

    def take(owner):
        writer, take.note = claim(tmp_path, owner)
        taken.append(writer)
        return writer

    yield take
    for each in taken:
        each.close(release=False)


def write(writer, step):
    written = writer.begin(step)
    written.mkdir()
    (written / "data").write_text(str(step))
    return written


def save(writer, *steps):
    for step in steps:
        writer.commit(write(writer, step), step)


def test_each_claim_raises_the_epoch_and_clears_away_what_the_last_one_left(tmp_path, take):
    take(job(1))
    write(take(job(2)), 5)
    take(job(2)).close(release=True)
    assert [path.name for path in tmp_path.iterdir()] == ["epoch-000000003"]
    assert not list(tmp_path.rglob("data"))


def test_a_stale_writer_commits_and_deletes_nothing(tmp_path, take):
    stale = take(job(1))
    save(stale, 1, 2, 3)
    written = write(stale, 4)
    take(job(2))
    written.mkdir(parents=True)  # as a framework's own save would
    for act in (
        lambda: stale.commit(written, 4),
        lambda: stale.prune(1, None),
        lambda: stale.set_aside(3, "damaged", ""),
        lambda: stale.rewind(1),
        lambda: stale.begin(5),
    ):
        with pytest.raises(FatalError, match="Superseded"):
            act()
    assert committed_steps(tmp_path) == [1, 2, 3]
    save(take(job(3)), 4)


def test_nor_does_one_that_still_holds_its_folder_open_as_an_nfs_client_would(tmp_path, take):
    stale = take(job(1))
    save(stale, 1)
    gate = os.open(stale.home / layout.STAGING, os.O_RDONLY)
    take(job(2))
    with pytest.raises(FileNotFoundError):
        os.rename(tmp_path / layout.step_name(1), "pruned", dst_dir_fd=gate)
    os.close(gate)


@pytest.mark.parametrize(
    ("late", "reason"),
    [
        (job(2, uid="a-2", created=200), "Superseded"),
        (job(9, uid="a-0", created=50), "FolderInUse"),
        (job(9, uid="a-1", created=200), "FolderInUse"),
    ],
    ids=["a lower attempt", "an older job", "the job before, made within the same second"],
)
def test_a_late_starter_cannot_fence_its_successor(take, late, reason):
    take(job(uid="a-1", created=200))
    current = take(job(3, uid="a-2", created=200))
    with pytest.raises(FatalError, match=reason):
        take(late)
    save(current, 1)


def test_a_claimant_that_slept_through_later_epochs_neither_fences_nor_revives_them(take, monkeypatch):
    take(job(1))
    fill, newer = claiming._fill, []

    def slow_fill(draft, record):
        if record.attempt == 2:
            newer.extend([take(job(3)), take(job(4))])
        fill(draft, record)

    monkeypatch.setattr(claiming, "_fill", slow_fill)
    with pytest.raises(FatalError, match="Superseded"):
        take(job(2))
    with pytest.raises(FatalError, match="Superseded"):
        save(newer[0], 2)
    save(newer[-1], 1)


@pytest.mark.parametrize("remade", [False, True])
def test_a_winner_that_is_overtaken_before_it_opens_its_gate_has_lost(tmp_path, take, monkeypatch, remade):
    rename, newer = Path.rename, []

    def slow_rename(source, target):
        if target == tmp_path / layout.epoch_name(1) / layout.STAGING:
            newer.append(take(job(2)))
            if remade:  # by a claimant that slept
                claiming._fill(target.parent, job(1))
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", slow_rename)
    with pytest.raises(FatalError, match="Superseded"):
        take(job(1))
    save(newer[0], 1)


@pytest.mark.parametrize("trial", range(5))
def test_of_attempts_that_start_together_only_the_highest_can_commit(take, trial):
    start = threading.Barrier(6)

    def begin(attempt):
        start.wait()
        try:
            return take(job(attempt))
        except FatalError:
            return None

    with ThreadPoolExecutor(6) as pool:
        *lower, highest = pool.map(begin, range(1, 7))
    for each in filter(None, lower):
        with pytest.raises(FatalError, match="Superseded"):
            save(each, 2)
    save(highest, 1)


def test_a_job_recreated_under_its_name_takes_over_even_from_workers_that_still_run(take):
    take(job(7))
    take(job(1, uid="a-2", created=101))
    assert take.note == "the folder was written by an earlier job of the same name"


@pytest.mark.parametrize("second", [job(name="team/b", uid="b", created=999), Owner()])
def test_a_second_live_job_is_refused_and_disturbs_nothing(tmp_path, take, monkeypatch, second):
    monkeypatch.setattr(staging, "HEARTBEAT_SECONDS", 0.02)
    first = take(job())
    with pytest.raises(FatalError, match="FolderInUse: job team/a is writing"):
        take(second)
    assert [path.name for path in tmp_path.iterdir()] == [first.home.name]
    save(first, 1)


@pytest.mark.parametrize("ending", ["finished", "long silent", "just killed"])
def test_another_job_may_have_the_folder_of_one_that_has_gone(take, monkeypatch, ending):
    first = take(job())
    first.close(release=ending == "finished")
    if ending == "long silent":
        os.utime(first.home / layout.HEARTBEAT, (0, time.time() - 3600))
    monkeypatch.setattr(claiming, "LEASE_SECONDS", 0.2 if ending == "just killed" else 3000)
    take(job(name="team/b", uid="b"))
    assert take.note == "the folder was written by job team/a"
    with pytest.raises(FatalError, match="FolderInUse: job team/b has taken over"):
        take(job(2))


def test_an_unreadable_owner_record_is_fatal_and_says_what_to_do(take):
    home = take(job()).home
    (home / layout.OWNER).write_text("{")
    with pytest.raises(FatalError, match=r"FolderDamaged.*remove epoch-000000001"):
        take(job(2))
    shutil.rmtree(home, ignore_errors=True)
    take(job(2))


def test_a_folder_that_cannot_be_made_is_fatal(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FatalError, match="FolderNotWritable"):
        claim(tmp_path / "file" / "job", job())


def test_a_commit_never_replaces_a_checkpoint(tmp_path, take):
    writer = take(job())
    save(writer, 1)
    (tmp_path / layout.step_name(1) / "data").write_text("first")
    with pytest.raises(OSError, match=r"not empty|exists"):
        save(writer, 1)
    assert (tmp_path / layout.step_name(1) / "data").read_text() == "first"


def test_what_users_keep_in_the_folder_is_neither_a_checkpoint_nor_pruned(tmp_path, take):
    theirs = ["model", "step-000000001.bak", "step-2", "step-0000000003"]
    for name in theirs:
        (tmp_path / name).mkdir()
    writer = take(job())
    save(writer, 7, 10**9)
    writer.prune(1, None)
    assert committed_steps(tmp_path) == [10**9]
    assert all((tmp_path / name).exists() for name in theirs)


def refusing(monkeypatch, code, refused):
    rename = Path.rename

    def unless_refused(path, target):
        if refused(path, target):
            raise OSError(code, os.strerror(code))
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", unless_refused)


def test_one_checkpoint_that_cannot_be_pruned_does_not_keep_the_others(tmp_path, take, monkeypatch):
    save(writer := take(job()), 1, 2, 3, 4)
    refusing(monkeypatch, errno.EACCES, lambda path, _: path.name == layout.step_name(1))
    with pytest.raises(PermissionError):
        writer.prune(1, None)
    assert committed_steps(tmp_path) == [1, 4]
    assert len(list(tmp_path.rglob("data"))) == 2


def test_a_name_that_is_taken_in_set_aside_gives_way_to_another(tmp_path, take):
    writer = take(job())
    for _ in range(2):
        save(writer, 1)
        writer.set_aside(1, "damaged", "why")
    names = sorted(path.parent.name for path in tmp_path.glob("set-aside/*/data"))
    assert names == ["step-000000001-damaged-1", "step-000000001-damaged-1-2"]


def test_a_checkpoint_that_cannot_be_set_aside_stays_where_it_was(tmp_path, take, monkeypatch):
    save(writer := take(job(1)), 1, 2)
    refusing(monkeypatch, errno.EXDEV, lambda _, target: target.parent.name == layout.SET_ASIDE)
    with pytest.raises(FatalError, match=r"FolderNotWritable.*same file system"):
        writer.rewind(1)
    take(job(2))
    assert committed_steps(tmp_path) == [1, 2]


def test_a_wait_for_another_jobs_lease_is_logged(take, monkeypatch, caplog):
    take(job()).close(release=True)
    take(job(name="team/b", uid="b-1")).close(release=False)
    assert not caplog.messages
    monkeypatch.setattr(claiming.time, "sleep", lambda _: monkeypatch.setattr(claiming, "LEASE_SECONDS", -1))
    take(job(name="team/c", uid="c-1"))
    assert "whether job team/b still uses" in caplog.text


def test_retention_keeps_the_newest_and_the_milestones():
    assert to_prune([500, 100, 200, 300, 350, 400], keep_last=2, keep_every_steps=200) == [100, 300, 350]
    assert to_prune([100], keep_last=0, keep_every_steps=None) == []


MOUNTS = """\
overlay / overlay rw 0 0
s3fs /mnt/my\\040bucket fuse.s3fs rw 0 0
/dev/sda /mnt/my\\040bucket/disk ext4 rw 0 0
mountpoint-s3 /checkpoints fuse rw 0 0
server:/s3fs /checkpoints2 nfs4 rw 0 0
"""


@pytest.mark.parametrize(
    ("path", "driver"),
    [
        ("/mnt/my bucket/job", "s3fs"),
        ("/mnt/my bucket/disk/job", None),
        ("/checkpoints/job", "mountpoint-s3"),
        ("/checkpoints2/job", None),
    ],
)
def test_object_stores_are_known_by_their_mounts(path, driver):
    assert mount.object_store_at(Path(path), MOUNTS) == driver


def cannot_rename(source, target):
    raise OSError(errno.ENOSYS, "Function not implemented")


def renames_by_copying(source, target):
    shutil.copytree(source, target, dirs_exist_ok=True)
    shutil.rmtree(source)


@pytest.mark.parametrize("rename", [cannot_rename, renames_by_copying])
def test_a_volume_with_no_atomic_rename_is_refused(tmp_path, monkeypatch, rename):
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(FatalError, match="NoAtomicRename"):
        claim(tmp_path, job())
    assert list(tmp_path.iterdir()) == []
