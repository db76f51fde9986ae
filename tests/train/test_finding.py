"""Which files a pattern gives, in folders as people have them."""

import glob
import os
from pathlib import Path
from unittest.mock import Mock

import pytest

from drawbar.train.finding import find_files
from tests.train.support import fatal, written


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        written(root / name, name)


def found(root, pattern):
    return [str(path.relative_to(root)) for path in find_files([f"{root}/{pattern}"])]


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize(
    "pattern",
    ["*", "**", "**/*.txt", "*/**/?.txt", "**/b/**", "./a/../**/*", ".h/**", "**/.*", "[[]*/*", "a//**.txt"],
)
def test_a_pattern_gives_the_files_that_glob_does(tmp_path, monkeypatch, pattern, relative):
    make(tmp_path, "in/1.txt", "in/a/2.txt", "in/a/b/3.txt", "in/a-b/4.txt", "in/[x]/5.txt", "in/.h/6.txt")
    make(tmp_path, "in/a/.7.txt", "in/a/b/c/8", "out/9.txt")
    (tmp_path / "in/link").symlink_to("../out")
    monkeypatch.chdir(tmp_path / "in")
    pattern = pattern if relative else f"{tmp_path}/in/{pattern}"
    paths = [Path(name).absolute() for name in sorted(glob.glob(pattern, recursive=True))]  # noqa: PTH207
    assert find_files([pattern]) == [path for path in paths if path.is_file()]


def test_links_to_a_folder_above_are_not_followed_without_end(tmp_path):
    make(tmp_path, "a/1.txt", "b/2.txt")
    for name in "ab":
        (tmp_path / name / "up").symlink_to("..")
    (tmp_path / "itself").symlink_to("itself")
    assert found(tmp_path, "**/*.txt") == ["a/1.txt", "b/2.txt"]
    assert len(found(tmp_path, "*/**/*.txt")) == 2


def test_any_depth_leaves_out_what_jobs_and_spark_write(tmp_path):
    make(tmp_path, "data/1.txt", "data/_temporary/0/1.txt", "job/notes.txt", "job/set-aside/step.txt")
    make(tmp_path, "job/step-000000001/files/a.txt", "job/epoch-000000001/writing/a.txt")
    make(tmp_path, *(f"job/model/{name}" for name in ("merges.txt", "config.json", "model.safetensors")))
    make(tmp_path, "job/step-000000001/manifest.json", "job/epoch-000000001/owner.json")
    assert found(tmp_path, "**/*.txt") == ["data/1.txt", "job/notes.txt"]
    assert found(tmp_path, "job/model/**/*.txt") == ["job/model/merges.txt"]


def test_any_depth_reads_a_users_folders_that_only_look_like_a_jobs(tmp_path, caplog):
    names = ["epoch-000000001/a.jsonl", "run/data/a.jsonl", "set-aside/a.jsonl", "step-000001000/a.jsonl"]
    make(tmp_path, *names, "run/config.json", "run/model.safetensors")
    assert found(tmp_path, "**/*.jsonl") == names
    (tmp_path / "latest").symlink_to("run")
    found(tmp_path, "**")
    assert not caplog.messages


def test_a_folder_is_listed_once_whatever_its_name(tmp_path, monkeypatch):
    make(tmp_path, *(f"talk [{number}]/a.txt" for number in range(20)))
    monkeypatch.setattr(os, "scandir", listed := Mock(wraps=os.scandir))
    assert len(found(tmp_path, "*/*.txt")) == 20
    assert listed.call_count == 21


def test_matches_that_give_no_data_are_warned_of(tmp_path, caplog):
    make(tmp_path, "README.md", "data/train.jsonl")
    assert found(tmp_path, "**") == ["README.md", "data/train.jsonl"]
    assert not caplog.messages
    (tmp_path / "unfetched").symlink_to("nowhere")
    assert found(tmp_path, "*") == ["README.md"]
    assert caplog.messages == [
        f"train.data.files matches links that lead nowhere: 1, such as {tmp_path}/unfetched",
        f"train.data.files matches folders from which nothing is read: 1, such as {tmp_path}/data",
    ]


@pytest.mark.parametrize(
    ("names", "hint"),
    [
        (["README.md", "data/train-0-of-1.jsonl.gz"], "**/*.jsonl.gz"),
        (["_SUCCESS", "day=1/a.snappy.parquet"], "**/*.parquet"),
        (["a.txt"], "*.txt"),
    ],
)
def test_a_folder_gets_a_hint_that_matches_its_data(tmp_path, names, hint):
    make(tmp_path, *names)
    assert fatal("DataNotFound", find_files, [str(tmp_path)]).endswith(f"try {tmp_path}/{hint}")
    assert found(tmp_path, hint) == names[-1:]
