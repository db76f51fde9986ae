"""Paths that no shell has expanded."""

import pytest
import torch

from drawbar import checkpoint
from drawbar.checkpoint.export import export


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("home", "here"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "home"


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_every_function_takes_a_tilde_for_the_home_folder(home):
    state = {"model": torch.nn.Linear(2, 2), "epoch": 3}
    checkpoint.save(state, "~/a")
    checkpoint.async_save(state, "~/b").result()
    with checkpoint.Checkpointer() as checkpointer:
        checkpointer.save(state, "~/c")
        checkpointer.start_save(state, "~/d").result()
        checkpointer.load(first := {}, "~/a")
    checkpoint.load(second := {}, "~/b")
    export("~/c", "~/e", config={})

    assert [first["epoch"], second["epoch"], *checkpoint.read_per_rank("~/d", "epoch")] == [3, 3, 3]
    assert checkpoint.verify("~/a") == checkpoint.read_manifest("~/a")
    assert (names_in(home), names_in(home.with_name("here"))) == (list("abcde"), [])


@pytest.mark.parametrize(("folder", "is_there"), [("~", True), ("~no-such-user", False)])
def test_a_folder_that_is_really_so_named_stays_in_use(home, folder, is_there):
    here = home.with_name("here") / folder
    if is_there:
        here.mkdir()
    checkpoint.save({"epoch": 3}, f"{folder}/a")
    checkpoint.load(state := {}, f"{folder}/a")
    assert (state, names_in(here), names_in(home)) == ({"epoch": 3}, ["a"], [])
