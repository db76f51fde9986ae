"""Claims, commits and fencing between nodes whose caches are out of date."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from drawbar import FatalError
from drawbar.folder import claim, committed_steps, layout
from drawbar.train.output import publish
from tests.folder.test_claim import job, save, write
from tests.nfs.volume import NODES, looked_up

pytestmark = pytest.mark.nfs


@pytest.fixture
def take(volume):
    taken = []

    def take(node, owner):
        taken.append(writer := claim(volume.on(node) / "team/job", owner)[0])
        return writer

    yield take
    for each in taken:
        each.close(release=False)


def test_the_nodes_really_do_answer_from_their_caches(volume):
    (volume.on(0) / "old").mkdir()
    assert [(volume.on(1) / name).exists() for name in ("old", "new")] == [True, False]
    (volume.on(0) / "old").rename(volume.on(0) / "new")
    assert [(volume.on(1) / name).exists() for name in ("old", "new")] == [True, False]


@pytest.mark.parametrize("act", ["begin", "commit", "prune", "set_aside", "rewind"])
def test_a_stale_writer_changes_nothing_and_learns_why(volume, take, act):
    stale = take(0, job(1))
    save(stale, 1, 2, 3)
    written = write(stale, 4)
    current = take(1, job(2))
    arguments = {
        "begin": (5,),
        "commit": (written, 4),
        "prune": (1, None),
        "set_aside": (3, "damaged", ""),
        "rewind": (1,),
    }
    with pytest.raises(FatalError, match="Superseded"):
        getattr(stale, act)(*arguments[act])
    assert committed_steps(volume.server / "team/job") == [1, 2, 3]
    save(current, 4)


def test_attempts_that_move_between_nodes_each_find_the_latest_checkpoint(volume, take):
    for attempt, node in enumerate([0, 1, 0, 2, 1, 1, 0], start=1):
        writer = take(node, job(attempt))
        assert committed_steps(writer.folder) == list(range(1, attempt))[-2:]
        save(writer, attempt)
        writer.prune(2, None)
    assert layout.epochs(volume.server / "team/job") == [7]


def test_of_nodes_that_claim_at_once_only_one_may_commit(take):
    def claim_on(node):
        try:
            return take(node, job(1))
        except FatalError as error:
            assert error.reason == "Superseded"

    def commits(writer):
        try:
            save(writer, writer.epoch)
        except FatalError:
            return False
        return True

    with ThreadPoolExecutor(len(NODES)) as pool:
        for _ in range(15):
            writers = [writer for writer in pool.map(claim_on, NODES) if writer]
            assert len({writer.epoch for writer in writers}) == len(writers)
            assert sum(map(commits, writers)) == 1


def test_another_job_sees_the_heartbeat_and_then_the_release(take):
    owner = take(0, job())
    other = job(name="team/b", uid="b-1")
    with pytest.raises(FatalError, match="FolderInUse"):
        take(1, other)
    owner.close(release=True)
    save(take(1, other), 1)


def test_a_folder_that_was_moved_away_is_not_claimed_under_its_old_name(volume, take):
    first = take(0, job())
    save(first, 1)
    first.close(release=True)
    looked_up(volume.on(0), "team/job")
    (volume.on(1) / "team/job").rename(volume.on(1) / "team/kept")
    save(take(0, job(uid="a-2", created=200)), 7)
    assert [committed_steps(volume.server / "team" / name) for name in ("kept", "job")] == [[1], [7]]


def test_a_model_that_another_node_has_just_put_out_is_set_aside_by_the_next(volume, take):
    staging = take(0, job(1))
    (draft := staging.begin(1)).mkdir()
    (draft / "by").write_text("this node")
    (volume.on(1) / "team/job/models").mkdir()
    looked_up(volume.on(0), "team/job/models")
    out = staging.folder / "models/final"
    assert not out.exists()
    (theirs := volume.on(1) / "team/job/models/final").mkdir()
    (theirs / "by").write_text("another")
    publish(staging, draft, out)
    assert (volume.server / "team/job/models/final/by").read_text() == "this node"
    assert [path.read_text() for path in volume.server.glob("team/job/set-aside/*/by")] == ["another"]
