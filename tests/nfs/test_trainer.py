"""The built-in trainer's cache and data, which other nodes may have changed a moment ago."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest

from drawbar import FatalError
from drawbar.train.cache import kept_beside, made_once, stamps
from drawbar.train.hub import fetch
from drawbar.train.parts import Group, made_in_parts, were_begun
from drawbar.train.rows import find_files
from tests.nfs.volume import looked_up

pytestmark = pytest.mark.nfs


def test_what_one_node_has_made_is_not_made_again_by_one_that_looked_too_early(volume):
    makers = []

    def get(node, meanwhile=lambda: None):
        def make(folder):
            makers.append(node)
            meanwhile()
            (folder / "file").write_text("whole")

        return made_once(volume.on(node), "thing", 1, "making", make)

    def look():
        (lock,) = volume.on(1).glob("*.lock")
        assert not lock.with_suffix("").exists()

    get(0, meanwhile=look)
    assert (get(1) / "file").read_text() == "whole"
    assert makers == [0]


@pytest.mark.parametrize("first_to_finish", [0, 1])
def test_without_locks_nodes_make_side_by_side_and_both_get_one_whole_folder(volume, first_to_finish):
    if volume.version != "3":
        pytest.skip("only this one is mounted with nolock")
    begun, go_on = [Event(), Event()], [Event(), Event()]

    def get(node):
        def make(folder):
            (folder / f"early-{node}").touch()
            begun[node].set()
            go_on[node].wait(60)
            folder.mkdir(exist_ok=True)  # as a download does
            (folder / f"late-{node}").touch()

        return sorted(path.name for path in made_once(volume.on(node), "thing", 1, "making", make).iterdir())

    with ThreadPoolExecutor(2) as pool:
        results, found = [], []
        for node in (0, 1):
            results.append(pool.submit(get, node))
            assert begun[node].wait(60)
        for node in (first_to_finish, 1 - first_to_finish):
            go_on[node].set()
            found.append(results[node].result())
    assert found == [[f"early-{first_to_finish}", f"late-{first_to_finish}"]] * 2
    assert not list(volume.server.glob("*.draft-*"))


def test_a_model_that_was_missing_is_found_as_soon_as_it_is_there(volume):
    looked_up(volume.on(0), ".")
    model = volume.on(0) / "model"
    with pytest.raises(FatalError, match="ModelNotFound"):
        fetch(str(model), None, [], volume.on(0))
    (volume.on(1) / "model").mkdir()
    assert fetch(str(model), None, [], volume.on(0)) == model


@pytest.mark.parametrize("pattern", ["data/*/train.txt", "**/train.txt"])
def test_data_that_has_just_come_into_one_of_many_folders_is_not_left_out(volume, pattern):
    for language in ("de", "en"):
        (volume.on(1) / "data" / language).mkdir(parents=True)
        looked_up(volume.on(0), f"data/{language}")
    for count, language in enumerate(("de", "en"), start=1):
        (volume.on(1) / "data" / language / "train.txt").write_text("text")
        assert len(find_files([str(volume.on(0) / pattern)])) == count


def test_data_that_was_missing_is_found_as_soon_as_it_is_there(volume):
    pattern = str(volume.on(0) / "data/*.txt")
    with pytest.raises(FatalError, match="DataNotFound"):
        find_files([pattern])
    (volume.on(1) / "data").mkdir()
    (volume.on(1) / "data/a.txt").write_text("text")
    assert find_files([pattern]) == [volume.on(0) / "data/a.txt"]


def test_data_that_another_node_has_rewritten_is_not_taken_for_the_old(volume):
    (volume.on(1) / "a.txt").write_text("old")
    looked_up(volume.on(0), "a.txt")
    (volume.on(1) / "a.txt").write_text("longer")
    ((_, size, _),) = stamps([volume.on(0) / "a.txt"])
    assert size == len("longer")


def test_a_node_goes_on_from_the_parts_that_another_finished(volume):
    groups, made = [Group([Path(name)], 1) for name in "abc"], []

    def join(parts, draft):
        (draft / "file").write_text("".join((part / "file").read_text() for part in parts))

    def get(node):
        def make_part(group, part):
            made.append((node, group[0].name))
            if made[-1] == (0, "c"):
                raise MemoryError
            (part / "file").write_text(group[0].name)

        def make(draft):
            assert were_begun(draft) == bool(node)
            looked_up(volume.on(1), ".")
            assert kept_beside(volume.on(1) / draft.name).exists() == bool(node)
            assert made_in_parts(draft, groups, "making", make_part, join)

        return made_once(volume.on(node), "thing", 1, "making", make)

    with pytest.raises(MemoryError):
        get(0)
    assert (get(1) / "file").read_text() == "abc"
    assert made == [(0, "a"), (0, "b"), (0, "c"), (1, "c")]
