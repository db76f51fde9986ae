import itertools

import pyarrow
import pyarrow.parquet
import pytest

from drawbar.train.chat import conversations, encode_conversation
from drawbar.train.tokenizer import load_tokenizer
from tests.train.chats import CALL, answer
from tests.train.support import CHATML, chat, chat_corpus, corpus_of, fatal, jsonl, save_tokenizer, written

# The first answer repeats the question, and a word of the template.
TALK = chat("assistant", "assistant", "And 語?", " Två ord \n")
ANSWERS = ["assistant<|end|>", "Två ord<|end|>"]
TEMPLATES = {
    "no generation tags": (CHATML, ANSWERS),
    "a default system turn": ("<|start|>system\nBe an assistant<|end|>\n" + CHATML, ANSWERS),
    "generation tags": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content | trim }}<|end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|end|>{% endif %}\n{% endfor %}",
        ANSWERS,
    ),
    "the last turn set apart": (
        CHATML.replace("{{ m.content", "{% if loop.last %}<think></think>\n{% endif %}{{ m.content"),
        ANSWERS,
    ),
    "spaces around the answer": (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %} {{ m.content | trim }} <|end|>{% endif %}{% endfor %}",
        ["assistant <|end|>", "Två ord <|end|>"],
    ),
}


def learned_runs(corpus, folder):
    runs = itertools.groupby(zip(corpus.tokens.tolist(), corpus.learned, strict=True), lambda pair: pair[1])
    decode = load_tokenizer(folder).decode
    return [decode([token for token, _ in run]).strip() for learned, run in runs if learned]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_loss_is_on_the_answers_and_the_tokens_that_end_them(tmp_path, name):
    template, answers = TEMPLATES[name]
    folder = save_tokenizer(tmp_path / "tokenizer", template=template)
    corpus = chat_corpus(tmp_path, [TALK], tokenizer=folder, length=200)
    assert corpus.tokens.tolist() == load_tokenizer(folder).apply_chat_template(TALK["messages"])["input_ids"]
    assert learned_runs(corpus, folder) == answers


def test_bytes_has_a_chat_template_and_parquet_holds_conversations(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([chat("Hi", "Hej")]), tmp_path / "a.parquet")
    corpus = corpus_of(tmp_path / "a.parquet", format="Chat")
    assert corpus.tokens.tobytes() == b"user: Hi\0assistant: Hej\0"
    assert corpus.tokens[corpus.learned].tobytes() == b"Hej\0"


@pytest.mark.parametrize(
    ("marks", "learned"),
    [
        ({"train": False}, b"B\0"),
        ({"training": "False"}, b"B\0"),
        ({"loss": False}, b"B\0"),
        ({"train": 0, "weight": 1}, b"B\0"),
        ({"train": True, "weight": 0}, b"B\0"),
        ({"train": True}, b"A\0B\0"),
        ({"train": None, "training": "", "loss": 0.3}, b"A\0B\0"),
    ],
    ids=str,
)
def test_an_answer_that_is_switched_off_is_only_context(tmp_path, marks, learned):
    row = chat("P", "A", "Q", "B")
    row["messages"][1] |= marks
    corpus = chat_corpus(tmp_path, [row])
    assert corpus.tokens.tobytes() == b"user: P\0assistant: A\0user: Q\0assistant: B\0"
    assert corpus.tokens[corpus.learned].tobytes() == learned


def test_rows_with_every_answer_switched_off_are_not_blamed_on_the_length(tmp_path, caplog):
    off = {"messages": [*chat("Q")["messages"], answer("A", train=False)]}
    assert len(chat_corpus(tmp_path, [off, chat("Q", "A")]).starts) == 2
    assert caplog.messages == ["1 of 2 conversations are left out, as all their answers are switched off"]
    assert fatal("BadData", chat_corpus, tmp_path, [off]).endswith("to learn that is not switched off")


def test_a_program_can_read_and_encode_one_conversation_at_a_time(tmp_path):
    path = written(tmp_path / "a.jsonl", jsonl([chat("Hi", "Hej")]))
    ((where, messages),) = conversations(path)
    assert (where, messages) == (f"{path}, line 1", chat("Hi", "Hej")["messages"])
    ids, learned = encode_conversation(load_tokenizer(None), messages, where)
    assert bytes(ids) == b"user: Hi\0assistant: Hej\0"
    assert bytes(itertools.compress(ids, learned)) == b"Hej\0"


def test_long_conversations_are_cut_and_those_with_no_answer_left_are_counted(tmp_path, caplog):
    corpus = chat_corpus(tmp_path, [chat("a", "b"), chat("a" * 99, "b"), chat("a", "b" * 99)], length=30)
    assert corpus.starts.tolist() == [0, 21, 52]
    assert "cuts 1 of 3 conversations short, and leaves out 1" in caplog.text
    assert "sequenceLength (5)" in fatal("BadData", chat_corpus, tmp_path, [chat("a", "b")], length=5)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "x"}, "no field 'messages'"),
        ({"messages": "x"}, "messages must be a list"),
        ({"messages": [{"speaker": "user", "content": "x"}]}, "messages[0] has no role"),
        ({"messages": [{"role": "assistant", "content": None}]}, "messages[0] has no content"),
        (chat("a", 4), "messages[1].content must be text"),
        (
            {"messages": [*TALK["messages"], {"role": "Assistant ", "content": "x"}]},
            "messages[4].role is 'Assistant ': write 'assistant'",
        ),
        (chat("a"), "no message has the role 'assistant'"),
        (chat([{"type": "image", "url": "a.png"}], "b"), "messages[0].content[0] must be text"),
        ({"messages": [answer("a", weight=0.5)]}, "messages[0].weight must be the number 0 or 1"),
        ({"messages": [answer(tool_calls="look")]}, "messages[0].tool_calls must be a list of objects"),
        ({"messages": [answer(tool_calls=[{}])]}, "the name in messages[0].tool_calls[0] must be text"),
        (
            {"messages": [answer(function_call=CALL["function"])]},
            "messages[0].function_call is an older form",
        ),
    ],
)
def test_a_bad_conversation_is_named_by_its_line(tmp_path, row, expected):
    assert f"chat.jsonl, line 2: {expected}" in fatal("BadData", chat_corpus, tmp_path, [TALK, row])


def test_a_template_may_refuse_a_row_and_must_exist(tmp_path):
    strict = save_tokenizer(tmp_path / "strict", template="{{ raise_exception('roles must alternate') }}")
    message = fatal("BadData", chat_corpus, tmp_path, [TALK], tokenizer=strict)
    assert message.endswith("line 1: the chat template refuses it: roles must alternate")
    plain = save_tokenizer(tmp_path / "plain", template=None)
    fatal("NoChatTemplate", chat_corpus, tmp_path, [TALK], tokenizer=plain)
