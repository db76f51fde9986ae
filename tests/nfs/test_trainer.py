"""The built-in trainer's cache and data, which other nodes may have changed a moment ago."""

import pytest

from drawbar import FatalError
from drawbar.train.cache import made_once, stamps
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
