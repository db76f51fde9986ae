"""Rows that train, but likely not as they were meant to, are counted in the log."""

import math
from unittest.mock import Mock

import pyarrow.parquet
import pytest

from tests.train import chats
from tests.train.formats import stored
from tests.train.support import chat, chat_corpus, corpus_of

ROW = chat("Q", "A")
COMPLETED = {"prompt": "Q", "completion": "A"}
TURNS = [{"from": "human", "value": "<image>Q"}, {"from": "gpt", "value": "A"}]
TEMPLATES = ["PLAIN", "THINKING", "CHANNELS", "OPEN", "TAGGED"]


@pytest.mark.parametrize(
    ("row", "remark"),
    [
        (ROW | {"images": ["a.jpg"]}, "only text is trained on, so 'images' is left out"),
        ({"conversations": TURNS, "video": "a.mp4"}, "only text is trained on, so 'video' is left out"),
        (ROW | {"label": False}, "the answers are learned though 'label' is false or 0"),
        (COMPLETED | {"label": 0}, "the answers are learned though 'label' is false or 0"),
        (COMPLETED | {"kto_tag": "False"}, "the answers are learned though 'kto_tag' is false or 0"),
        (
            {"messages": [chats.question("Q"), chats.answer("AB", train_detail=[{"end_offset": 0}])]},
            "an answer is learned whole or not at all, so 'train_detail' is left out",
        ),
        (ROW | {"system": "You are a pirate."}, "the field 'system' is left out beside 'messages'"),
        (
            {"messages": [*ROW["messages"], {"role": "gpt", "content": "B"}]},
            "a role other than system, user, assistant and tool is rendered as written, and not learned,",
        ),
        (chat("Q", ""), "an empty answer teaches the model to stop at once"),
        (COMPLETED | {"input": "I"}, "the field 'input' is left out"),
        (
            {"instruction": "Q", "input": "I", "output": "A", "context": "C"},
            "the field 'context' is left out",
        ),
    ],
)
def test_what_training_does_not_heed_is_counted(tmp_path, caplog, row, remark):
    harmless = ROW | {"images": [], "video": math.nan, "audio": None, "label": 2, "context": "Q"}
    harmless["messages"] = [each | {"train_detail": "[]"} for each in ROW["messages"]]
    assert len(chat_corpus(tmp_path, [harmless, row, row]).starts) == 4
    assert caplog.messages == [f"{remark} in 2 of 3 conversations, first at {tmp_path}/chat.jsonl, line 2"]


def test_a_tables_images_are_noticed_without_being_decoded(tmp_path, caplog, monkeypatch):
    path = stored(tmp_path / "a.parquet", [ROW | {"image": {"bytes": b"\x89PNG"}}])
    asked, read = Mock(), pyarrow.parquet.ParquetFile.iter_batches

    def spy(file, **options):
        asked(options["columns"])
        return read(file, **options)

    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", spy)
    corpus_of(path, format="Chat")
    assert "'image' is left out in 1 of 1" in caplog.text
    asked.assert_called_with(["messages"])


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_prompt_that_was_already_put_through_the_template_is_counted(tmp_path, caplog, monkeypatch, name):
    tokenizer = chats.tokenizer_with(getattr(chats, name))
    monkeypatch.setattr("drawbar.train.corpus.load_tokenizer", lambda _: tokenizer)
    wrapped = tokenizer.apply_chat_template(ROW["messages"][:1], tokenize=False, add_generation_prompt=True)
    rows = [{"prompt": prompt, "completion": "A"} for prompt in ("Are you an assistant?", wrapped)]
    chat_corpus(tmp_path, rows, length=200)
    (warning,) = caplog.messages
    assert (
        f"already has its markup in 1 of 2 conversations, first at {tmp_path}/chat.jsonl, line 2" in warning
    )


def test_a_template_with_no_header_finds_no_markup(tmp_path, caplog, monkeypatch):
    tokenizer = chats.tokenizer_with("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    monkeypatch.setattr("drawbar.train.corpus.load_tokenizer", lambda _: tokenizer)
    assert len(chat_corpus(tmp_path, [chat("Two\nlines", "A")]).starts) == 2
    assert not caplog.messages


def test_whoever_finds_the_tokens_in_the_cache_gets_the_warnings_too(tmp_path, caplog):
    path = stored(tmp_path / "a.jsonl", [ROW | {"images": ["a.jpg"]}, chat("Q" * 99, "A")])
    assert not corpus_of(path, format="Chat").earlier_warnings
    assert len(caplog.messages) == 2
    assert corpus_of(path, format="Chat").earlier_warnings == caplog.messages
