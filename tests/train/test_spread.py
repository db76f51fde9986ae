"""Tokenizing in several processes."""

import contextlib
import fcntl
import itertools
import json
import multiprocessing
import os
import random
import signal

import pytest
import torch

from drawbar import FatalError
from drawbar.train.cache import made_once
from drawbar.train.spread import in_parallel, process_count
from tests.agent.harness import is_alive, wait_for
from tests.train.support import PROSE, chat, chat_corpus, corpus_of, fatal, jsonl, save_tokenizer, written

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

GIB = 1 << 30


@pytest.fixture(autouse=True)
def three_processes(monkeypatch):
    monkeypatch.setattr("drawbar.train.spread.process_count", lambda *_: 3)


def with_pid(number):
    return number, os.getpid()


@pytest.mark.parametrize(
    ("cores", "free", "count"),
    [
        (8, [100 * GIB], 8),
        (8, [], 8),
        (192, [1000 * GIB], 16),
        (192, [1000 * GIB, 2 * GIB], 4),
        (8, [0], 1),
    ],
)
def test_there_is_a_process_for_each_core_that_memory_has_room_for(cores, free, count):
    assert process_count(cores, free) == count


def test_results_keep_their_order_and_the_processes_end():
    numbers, pids = zip(*in_parallel(with_pid, range(50)), strict=True)
    assert numbers == tuple(range(50))
    assert len(set(pids) - {os.getpid()}) == 3
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize("count", [0, 1, 3])
def test_little_work_forks_nothing(count):
    assert list(in_parallel(with_pid, range(count))) == [(number, os.getpid()) for number in range(count)]


def test_a_daemon_does_the_work_itself(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert {pid for _, pid in in_parallel(with_pid, range(9))} == {os.getpid()}


def test_only_a_little_is_read_ahead():
    source = itertools.count()
    assert list(itertools.islice(in_parallel(abs, source), 100)) == list(range(100))
    assert next(source) <= 100 + 2 * 3


@pytest.mark.parametrize("huge", [{0}, {29}, {7, 8, 9, 20}, set(range(30))])
def test_one_other_process_does_all_the_huge_batches(huge):
    results = list(in_parallel(with_pid, range(30), huge.__contains__))
    assert [number for number, _ in results] == list(range(30))
    (pid,) = {pid for number, pid in results if number in huge}
    assert pid != os.getpid()


def _die_meanwhile(path):
    results = in_parallel(lambda _: (os.getpid(), bytes(1 << 20)), itertools.count())
    path.write_text(json.dumps([pid for pid, _ in itertools.islice(results, 6)]))
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_processes_die_with_their_parent(tmp_path):
    parent = multiprocessing.get_context("fork").Process(target=_die_meanwhile, args=(tmp_path / "pids",))
    parent.start()
    # Not `join`, which waits on a pipe that the children hold too.
    wait_for(lambda: not parent.is_alive())
    pids = set(json.loads((tmp_path / "pids").read_text()))
    assert len(pids) == 3
    wait_for(lambda: not any(map(is_alive, pids)))


def test_the_lock_is_free_after_an_error_though_the_processes_live_on(tmp_path):
    with contextlib.closing(in_parallel(abs, itertools.count())) as results:
        with pytest.raises(ZeroDivisionError):
            made_once(tmp_path, "thing", 1, "making", lambda _: 1 / next(results))
        with next(tmp_path.glob("*.lock")).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert next(results) == 1


def test_the_first_fatal_error_keeps_its_reason():
    def work(number):
        if number >= 10:
            raise FatalError("BadData", f"row {number}")

    assert fatal("BadData", list, in_parallel(work, range(20))) == "row 10"


def test_a_killed_process_is_an_error_that_a_restart_may_cure():
    def work(number):
        if number == 10:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RuntimeError, match="worker"):
        list(in_parallel(work, range(20)))


def test_no_random_number_is_drawn():
    before = torch.get_rng_state()
    list(in_parallel(abs, range(9)))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("name", ["text.txt", "rows.jsonl", "chat.jsonl"])
@pytest.mark.parametrize("style", ["bytelevel", "metaspace"])
def test_the_cache_is_the_same_as_from_one_process(tmp_path, monkeypatch, caplog, name, style):
    monkeypatch.setattr("drawbar.train.text._BATCH", 1 << 11)
    monkeypatch.setattr("drawbar.train.chat._HUGE_BYTES", 2300)
    tokenizer, cut = save_tokenizer(tmp_path / "tokenizer", style), random.Random(0).randrange
    texts = [PROSE[(start := cut(9000)) : start + cut(5, 400)] for _ in range(200)]
    content = {
        "text.txt": PROSE * 2,
        "rows.jsonl": jsonl({"text": text} for text in texts),
        "chat.jsonl": jsonl(chat(*pair) for pair in itertools.pairwise(texts)),
    }
    made = []
    for count in (1, 3):
        monkeypatch.setattr("drawbar.train.spread.process_count", lambda *_, count=count: count)
        (folder := tmp_path / str(count)).mkdir()
        caplog.clear()
        path, form = written(folder / name, content[name]), "Chat" if "chat" in name else "Text"
        corpus = corpus_of(path, tokenizer=tokenizer, length=128, format=form)
        made.append(({file.name: file.read_bytes() for file in corpus.folder.iterdir()}, caplog.messages))
    assert made[0] == made[1]


def test_a_row_that_another_process_refuses_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("drawbar.train.text._BATCH", 1 << 10)
    template = (
        "{% for m in messages %}{{ raise_exception('no') if 'bad' in m.content else m.content }}{% endfor %}"
    )
    tokenizer = save_tokenizer(tmp_path / "tokenizer", template=template)
    rows = [chat("Hi", "bad" if number in (70, 90) else "Hello") for number in range(1, 100)]
    assert "line 70: the chat template refuses it" in fatal(
        "BadData", chat_corpus, tmp_path, rows, tokenizer=tokenizer
    )
    assert not list(tmp_path.glob(".cache/*/tokens"))


@pytest.mark.parametrize("place", ["message", "arguments", "padded tools"])
def test_a_row_of_any_depth_is_learned_or_named(tmp_path, place):
    row = chat("Hi", "Hello")
    if place == "padded tools":
        row["tools"] = [{"name": "f", "parameters": {"properties": {"a": None, "b": "NEST"}}}]
    else:
        call = {"name": "f", "arguments": {"a": "NEST"}}
        row["messages"][1] |= {"tool_calls": [call]} if place == "arguments" else {"note": "NEST"}
    outcomes = set()
    for depth in (10, *range(300, 1001, 25), 100_000):
        path = written(
            tmp_path / f"{depth}.jsonl", json.dumps(row).replace('"NEST"', "[" * depth + "]" * depth)
        )
        try:
            outcomes.add(bool(corpus_of(path, format="Chat", length=9000).learned.any()))
        except FatalError as error:
            outcomes.add((error.reason, "line 1" in error.message))
    assert outcomes == {True, ("BadData", True)}
