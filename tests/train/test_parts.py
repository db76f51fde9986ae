"""Data in many files is tokenized in parts, which outlast a restart."""

import errno
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from drawbar.train import corpus, parts
from drawbar.train.cache import name_for
from drawbar.train.tokenizing import Tokenizing
from tests.ranks import start_process
from tests.train.chats import answer, question
from tests.train.support import PROSE, chat, corpus_of, fatal, jsonl, no_locks, save_tokenizer, written

MIB = 1 << 20
TOKENS = b"".join(b"%d\n\0" % number for number in range(4))
THOUGHTFUL = {"messages": [question("Q"), answer("A", reasoning_content="Hm")]}
CHATS = [
    [chat("a", "b"), chat("a", "b" * 99)],
    [chat("a" * 99, "b")],  # nothing of this part is kept
    [],
    [THOUGHTFUL, chat("c", "d" * 99), chat("e", "f")],
    [THOUGHTFUL],
]


@pytest.fixture
def one_file_a_part(monkeypatch):
    monkeypatch.setattr(parts, "in_groups", each_alone)


def each_alone(files, _):
    return [parts.Group([path], 1) for path in files]


def texts(folder, count=4):
    return [written(folder / f"{number}.txt", str(number)) for number in range(count)]


def left_in_cache(folder):
    return sorted(path.suffix for path in (folder / ".cache").iterdir())


def at_part(patch, name, happen=lambda part: None):
    """Returns the names of the files that get tokenized."""
    tokenized, write_part = [], Tokenizing.write_part

    def watched(self, files, part):
        tokenized.append(files[0].name)
        write_part(self, files, part)
        if files[0].name == name:
            happen(part)

    patch(Tokenizing, "write_part", watched)
    return tokenized


@pytest.mark.parametrize(
    ("mebibytes", "counts"),
    [
        ([], []),
        ([0, 0], []),
        ([10_000], []),
        ([100, 100, 55], []),
        ([3000, 1000], []),
        ([300, 300], [1, 1]),
        ([100, 156, 300, 0, 1], [2, 1, 2]),
        ([256] * 3000, [3] * 1000),
    ],
)
def test_files_are_grouped_in_order_by_size(mebibytes, counts):
    files = [Path(str(number)) for number in range(len(mebibytes))]
    groups = parts.in_groups(files, [size * MIB for size in mebibytes])
    assert [len(group.files) for group in groups] == counts
    assert [path for group in groups for path in group.files] == files[: sum(counts)]


def full_while_joining(patch):
    write = Tokenizing._write

    def once(self, folder, chunks):
        write(self, folder, chunks)
        patch(Tokenizing, "_write", write)
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    patch(Tokenizing, "_write", once)


@pytest.mark.parametrize("full", [False, True], ids=["with room", "over a quota at the end"])
@pytest.mark.parametrize("form", ["Text", "Chat"])
def test_parts_give_the_same_files_and_warnings_as_one_pass(tmp_path, monkeypatch, caplog, form, full):
    rows = CHATS if form == "Chat" else [[{"text": PROSE[:size]}] * 2 for size in (900, 0, 40, 1000)]
    files = [written(tmp_path / f"{number}.jsonl", jsonl(each)) for number, each in enumerate(rows)]
    tokenizer = save_tokenizer(tmp_path / "tokenizer")  # its tokens take two bytes

    def made():
        caplog.clear()
        folder = corpus_of(*files, format=form, tokenizer=tokenizer, length=30).folder
        assert left_in_cache(tmp_path) == ["", ".lock"]
        content = {path.name: path.read_bytes() for path in folder.iterdir()}
        shutil.rmtree(folder)
        return content, {each.message for each in caplog.records if each.name != parts.__name__}

    whole = made()
    assert len(whole[1]) == (3 if form == "Chat" else 1)
    monkeypatch.setattr(parts, "_LEAST_BYTES", 1)
    if full:
        full_while_joining(monkeypatch.setattr)
    monkeypatch.setattr("drawbar.train.tokenizing._BLOCK", 2)
    tokenized = at_part(monkeypatch.setattr, None)
    assert made() == whole
    assert len(tokenized) == 4
    assert ("in one pass, as its parts cannot be kept: Disk quota" in caplog.text) == full


def _die_in_the_third_part(files):
    parts.in_groups = each_alone
    at_part(setattr, "2.txt", lambda _: os.kill(os.getpid(), signal.SIGKILL))
    corpus_of(*files)


def test_after_a_kill_the_finished_parts_are_not_even_read(tmp_path, monkeypatch, caplog, one_file_a_part):
    files = texts(tmp_path)
    start_process(_die_in_the_third_part, files).join()
    stamp = files[0].stat().st_mtime_ns
    os.utime(written(files[0], b"\xff"), ns=(stamp, stamp))

    tokenized = at_part(monkeypatch.setattr, None)
    assert corpus_of(*files).tokens.tobytes() == TOKENS
    assert tokenized == ["2.txt", "3.txt"]
    assert caplog.messages == [f"tokenizing the data, part {number} of 4" for number in (3, 4)]
    assert left_in_cache(tmp_path) == ["", ".lock"]


def test_parts_of_data_that_has_changed_since_are_not_used(tmp_path, one_file_a_part):
    files = texts(tmp_path)
    start_process(_die_in_the_third_part, files).join()
    written(files[0], "new")
    assert corpus_of(*files).tokens.tobytes().startswith(b"new\n\0")


@pytest.mark.parametrize("name", ["tokens", "warnings.json", "sizes.json"])
def test_parts_that_were_cut_short_are_made_again(tmp_path, one_file_a_part, name):
    files = texts(tmp_path)
    start_process(_die_in_the_third_part, files).join()
    first, second = (path for path in tmp_path.rglob(f"part-*/{name}") if not path.parent.suffix)
    os.truncate(first, 1)
    os.truncate(second, 1)
    assert corpus_of(*files).tokens.tobytes() == TOKENS


@pytest.mark.parametrize("library", ["transformers", "tokenizers"])
def test_parts_that_another_release_of_a_library_made_are_not_used(
    tmp_path, monkeypatch, one_file_a_part, library
):
    files = texts(tmp_path)
    start_process(_die_in_the_third_part, files).join()
    monkeypatch.setattr(getattr(corpus, library), "__version__", "99.0.0")
    tokenized = at_part(monkeypatch.setattr, None)
    monkeypatch.setattr(corpus, "_check", check := Mock())
    assert corpus_of(*files).tokens.tobytes() == TOKENS
    assert (len(tokenized), check.call_count) == (4, 1)


def test_the_checks_warnings_outlast_a_restart(tmp_path, caplog, one_file_a_part):
    files = [*texts(tmp_path), written(tmp_path / "100%s.txt", "")]
    start_process(_die_in_the_third_part, files).join()
    corpus_of(*files)
    assert f"{files[-1]} holds no text" in caplog.messages
    assert corpus_of(*files).earlier_warnings == [f"{files[-1]} holds no text"]


def failing(fault):
    def fail(_):
        raise fault

    return fail


@pytest.mark.parametrize("fault", [MemoryError(), OSError(errno.EIO, "Input/output error")], ids=repr)
def test_parts_outlast_a_fault_that_may_pass(tmp_path, monkeypatch, one_file_a_part, fault):
    files = texts(tmp_path)
    with monkeypatch.context() as patches, pytest.raises(type(fault)):
        at_part(patches.setattr, "2.txt", failing(fault))
        corpus_of(*files)
    tokenized = at_part(monkeypatch.setattr, None)
    assert corpus_of(*files).tokens.tobytes() == TOKENS
    assert tokenized == ["2.txt", "3.txt"]


@pytest.mark.parametrize(
    "happen",
    [
        pytest.param(failing(OSError(errno.ENOSPC, "No space left on device")), id="a full volume"),
        pytest.param(failing(OSError(errno.EACCES, "Permission denied")), id="another user's folder"),
        pytest.param(lambda part: shutil.rmtree(part.parent), id="another maker gave them up"),
    ],
)
def test_parts_that_cannot_be_kept_make_way_for_one_pass(tmp_path, monkeypatch, one_file_a_part, happen):
    def with_their_room(*arguments):
        assert not list(tmp_path.rglob("part-*"))
        write_whole(*arguments)

    write_whole, tokenized = Tokenizing.write_whole, at_part(monkeypatch.setattr, "2.txt", happen)
    monkeypatch.setattr(Tokenizing, "write_whole", with_their_room)
    assert corpus_of(*texts(tmp_path)).tokens.tobytes() == TOKENS
    assert tokenized == ["0.txt", "1.txt", "2.txt"]


def test_a_bad_last_file_is_found_before_any_part_is_made_at_every_try(
    tmp_path, monkeypatch, one_file_a_part
):
    files, tokenized = (
        [*texts(tmp_path), written(tmp_path / "z.txt", b"\xff")],
        at_part(monkeypatch.setattr, None),
    )
    for _ in range(2):
        assert "z.txt, line 1" in fatal("BadData", corpus_of, *files)
    assert not tokenized


def test_data_with_nothing_to_learn_in_any_part_is_refused_and_leaves_nothing(tmp_path, one_file_a_part):
    rows = [[chat("a" * 99, "b")], [chat("c" * 99, "d")], []]
    files = [written(tmp_path / f"{number}.jsonl", jsonl(each)) for number, each in enumerate(rows)]
    assert "1.jsonl, line 1: like all the rows" in fatal("BadData", corpus_of, *files, format="Chat")
    assert left_in_cache(tmp_path) == [".lock"]


@pytest.mark.parametrize(
    ("free", "left", "made"),
    [(770, None, 1), (790, None, 4), (0, "{}", 3), (770, "{}.draft-1", 1), (770, "part-outdated", 1)],
)
def test_the_first_part_tells_whether_all_will_fit(tmp_path, monkeypatch, free, left, made):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    (draft := tmp_path / "thing.draft-1").mkdir()
    if left:  # once a part is finished, the room is partly taken by parts
        first = name_for("part", [None, [str(tmp_path / "0.txt")]])
        (tmp_path / "thing.kept" / left.format(first)).mkdir(parents=True)
    make, join = Mock(side_effect=lambda _, part: written(part / "file", "x" * 100)), Mock()
    joined = parts.made_in_parts(draft, each_alone(texts(tmp_path), None), "making", make, join)
    assert make.call_count == made
    assert joined == join.called == (tmp_path / "thing.kept").exists() == (made > 1)


@pytest.mark.parametrize("when", ["checking", "tokenizing"])
def test_with_no_locks_a_maker_that_is_overtaken_stops(tmp_path, monkeypatch, one_file_a_part, when):
    def overtake(*_):
        if not rivals:
            rivals.append(None)
            corpus_of(*files)

    files, rivals = texts(tmp_path), []
    monkeypatch.setattr("fcntl.flock", no_locks)
    tokenized = at_part(monkeypatch.setattr, "1.txt", overtake)
    if when == "checking":
        monkeypatch.setattr("drawbar.train.corpus._check", overtake)
    assert corpus_of(*files).tokens.tobytes() == TOKENS
    assert (tokenized.count("0.txt"), tokenized.count("3.txt")) == (1, 1)
    assert left_in_cache(tmp_path) == ["", ".lock"]
