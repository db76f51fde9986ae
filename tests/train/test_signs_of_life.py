"""What the agent hears from the trainer outside its Run."""

from unittest import mock

from drawbar import link
from drawbar.train import loop
from drawbar.train.cache import stamps
from drawbar.train.chat import write_conversations
from drawbar.train.conversations import conversation_of
from drawbar.train.rows import find_files
from drawbar.train.tokenizer import load_tokenizer
from drawbar.train.tokenizing import Tokenizing
from tests.ranks import run_ranks
from tests.train.jobs import one_rank
from tests.train.support import chat, fatal, jsonl, train_spec, written

STAGES = {"gather_sources": True, "join": False, "build_learner": True, "write_output": True}


def _timed_stages(folder):
    seen = {}

    def noting(name, stage):
        def noted(*arguments):
            seen[name] = link.current().state.timed
            return stage(*arguments)

        return noted

    with mock.patch.multiple(loop, **{name: noting(name, getattr(loop, name)) for name in STAGES}):
        one_rank(train_spec(steps=1), folder)
    return seen


def test_all_its_own_work_is_timed_but_not_the_wait_for_other_workers(tmp_path):
    assert run_ranks(1, _timed_stages, tmp_path / "job") == [STAGES]


def beats_of(work):
    before = link.current().beats
    work()
    return link.current().beats - before


def test_each_file_that_is_listed_or_looked_at_is_a_sign(tmp_path):
    files = [written(tmp_path / f"{number}.txt", "a") for number in range(50)]
    assert beats_of(lambda: find_files([str(tmp_path / "*.txt")])) >= 3 * 50
    assert beats_of(lambda: stamps(files)) == 50


def test_so_is_each_batch_of_tokens_though_another_node_has_taken_the_draft_away(tmp_path, monkeypatch):
    monkeypatch.setattr("drawbar.train.tokenizing.encode_in_batches", lambda *_: iter([[1, 2]] * 7))
    tokenizing = Tokenizing(train_spec().data, 16, load_tokenizer(None))
    assert beats_of(lambda: tokenizing.write_whole([], tmp_path)) == 7
    assert beats_of(lambda: tokenizing.write_part([], tmp_path)) == 7


def test_so_are_conversations_that_are_left_out(tmp_path):
    rows = [conversation_of(chat("long " * 9, "Hello"), "here")]
    kept = write_conversations(tmp_path, rows, load_tokenizer(None), 32)
    assert beats_of(lambda: fatal("BadData", list, kept)) > 0


def test_so_is_each_block_of_a_mask_that_is_joined_or_hashed(tmp_path, monkeypatch):
    tokenizing = Tokenizing(
        train_spec(data={"files": ["a"], "format": "Chat"}).data, 200, load_tokenizer(None)
    )
    (part := tmp_path / "part").mkdir()
    tokenizing.write_part([written(tmp_path / "a.jsonl", jsonl([chat("Q", "A" * 80)]))], part)
    monkeypatch.setattr("drawbar.train.tokenizing._BLOCK", 1)
    assert beats_of(lambda: tokenizing.join([part], tmp_path)) >= 3 * (part / "learned").stat().st_size
