"""Chat data with no `messages`: each form must train as the same conversation in that field does."""

import json
import math

import pyarrow
import pyarrow.parquet
import pytest

from tests.train.chats import TOOL, answer, question
from tests.train.formats import stored
from tests.train.support import corpus_of, fatal

SYSTEM = {"role": "system", "content": "S"}
ONE = [question("Q"), answer("A")]
TWO = [question("P"), answer("B"), *ONE]
LAST_OF_TWO = [question("P"), answer("B", weight=0), *ONE]
CALL = {"name": "look", "arguments": {"at": "Oslo"}}
CALLING = [question("Q"), answer("", tool_calls=[CALL]), {"role": "tool", "content": "R"}, answer("A")]


def turns(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


SHARED = turns(("human", "Q"), ("gpt", "A"))
FORMS = {
    "ShareGPT": ({"id": 7, "conversations": turns(("system", "S")) + SHARED}, [SYSTEM, *ONE]),
    "with weights": (
        {"conversations": [*turns(("user", "P")), {"from": "gpt", "value": "B", "weight": 0.0}, *SHARED]},
        LAST_OF_TWO,
    ),
    "with Axolotl's switch": (
        {"conversations": [*turns(("user", "P")), {"from": "gpt", "value": "B", "train": False}, *SHARED]},
        LAST_OF_TWO,
    ),
    "as text": ({"conversations": json.dumps(SHARED)}, ONE),
    "with roles": ({"conversation": ONE}, ONE),
    "under messages": ({"messages": SHARED}, ONE),
    "there with a system column": ({"messages": SHARED, "system": "S"}, [SYSTEM, *ONE]),
    "with its words as roles": ({"conversations": [{"role": "human", "content": "Q"}, answer("A")]}, ONE),
    "in a table of several forms": ({"messages": None, "conversations": SHARED}, ONE),
    "whose gaps are empty": ({"messages": "", "conversation": [], "prompt": "Q", "completion": "A"}, ONE),
    "that has no completion": ({"prompt": "", "completion": "", "instruction": "Q", "output": "A"}, ONE),
    "but a prompt": ({"prompt": "P", "completion": None, "instruction": "Q", "output": "A"}, ONE),
    "with a system column": ({"conversations": SHARED, "system": "S"}, [SYSTEM, *ONE]),
    "that repeats the first message": ({"conversations": [SYSTEM, *SHARED], "system": "S"}, [SYSTEM, *ONE]),
    "with calls": (
        {
            "conversations": turns(
                ("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "R"), ("gpt", "A")
            )
        },
        CALLING,
    ),
    "a completion": ({"prompt": "Q", "completion": "A"}, ONE),
    "of messages": ({"prompt": TWO[:3], "completion": TWO[3:]}, LAST_OF_TWO),
    "of messages as text": ({"prompt": json.dumps(TWO[:3]), "completion": json.dumps(TWO[3:])}, LAST_OF_TWO),
    "of turns as text": ({"prompt": json.dumps(SHARED[:1]), "completion": json.dumps(SHARED[1:])}, ONE),
    "that is approved": ({"prompt": "Q", "completion": "A", "label": True}, ONE),
    "of text, to messages": ({"prompt": ONE[:1], "completion": "A"}, ONE),
    "of messages, to text": ({"prompt": "Q", "completion": ONE[1:]}, ONE),
    "that is JSON": (
        {"prompt": '[{"role": "user"}]', "completion": json.dumps(ONE)},
        [question('[{"role": "user"}]'), answer(json.dumps(ONE))],
    ),
    "that is a person's record": (
        {"prompt": ONE[:1], "completion": '{"role": "user"}'},
        [question("Q"), answer('{"role": "user"}')],
    ),
    "that is a call, as text": (
        {"prompt": ONE[:1], "completion": json.dumps([{"role": "assistant", "tool_calls": [CALL]}])},
        CALLING[:2],
    ),
    "Alpaca": ({"instruction": "Q", "input": "I", "output": "A"}, [question("Q\n\nI"), answer("A")]),
    "with gaps": ({"instruction": "Q", "input": math.nan, "output": "A", "system": "", "history": None}, ONE),
    "with an input alone": ({"instruction": "", "input": "Q", "output": "A"}, ONE),
    "with a history": (
        {"instruction": "Q", "output": "A", "history": [["P", "B"]], "system": "S"},
        [SYSTEM, *TWO],
    ),
    "messages come first, and alone": (
        {"messages": ONE, "conversations": turns(("gpt", "X")), "system": "X", "rejected": "X"},
        ONE,
    ),
}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_tokens_and_the_mask_of_its_messages(tmp_path, form, suffix):
    row, messages = FORMS[form]
    given, plain = (
        corpus_of(stored(tmp_path / name, [each | {"tools": [TOOL]}]), format="Chat", length=600)
        for name, each in ((f"given.{suffix}", row), ("plain.jsonl", {"messages": messages}))
    )
    assert given.tokens.tobytes() == plain.tokens.tobytes()
    assert given.learned.tolist() == plain.learned.tolist()


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"conversations": "Q: A"}, "conversations must be a list of objects"),
        ({"conversations": turns(("Anna", "Q"))}, "conversations[0].from is 'Anna', and must be one of"),
        ({"conversations": turns(("human", "Q"), ("gpt", None))}, "conversations[1].value must be text"),
        ({"conversations": turns(("function_call", "look()"))}, "conversations[0].value must be a call"),
        ({"conversations": [SYSTEM, *ONE], "system": "T"}, "system and conversations[0] are different"),
        ({"prompt": "Q", "completion": None}, "completion must be text, not null"),
        ({"prompt": [{"role": "user"}], "completion": "A"}, "prompt[0] has no content"),
        ({"prompt": repr(ONE[:1]), "completion": "A"}, "prompt must be a list of objects"),
        ({"prompt": ONE[:1], "completion": json.dumps(ONE[1:])[:-3]}, "completion must be a list"),
        ({"prompt": ONE[:1], "completion": json.dumps(ONE[1])}, "completion must be a list"),
        ({"prompt": ONE[:1], "completion": json.dumps(ONE)}, "completion starts with a question"),
        ({"prompt": ONE[:1], "completion": '[{"role": "assistant", "cont'}, "completion must be a list"),
        ({"prompt": ONE, "completion": " goes on"}, "prompt ends with the start of an answer"),
        ({"prompt": "Q", "completion": "A", "label": False}, "label is false, as in preference data"),
        ({"instruction": "Q", "output": "A", "kto_tag": False}, "kto_tag is false"),
        ({"conversations": SHARED, "chosen": "B", "rejected": "C"}, "it has a rejected answer"),
        ({"instruction": "Q", "output": 4}, "output must be text, not int"),
        ({"instruction": "Q", "output": "A", "history": ["PB"]}, "history must be a list of pairs"),
    ],
)
def test_a_broken_row_is_named_in_its_own_words(tmp_path, row, problem, suffix):
    path = stored(tmp_path / f"a.{suffix}", [row])
    place = "row" if suffix == "parquet" else "line"
    assert f"{path}, {place} 1: {problem}" in fatal("BadData", corpus_of, path, format="Chat")


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_row_of_no_form_is_told_of_them_all(tmp_path, suffix):
    path = stored(tmp_path / f"a.{suffix}", [{"prompt": "Q", "response": "A"}])
    assert fatal("BadData", corpus_of, path, format="Chat").endswith(
        "no field 'messages'; the fields are 'prompt', 'response'. Also read: 'conversations', "
        "'conversation', 'prompt' with 'completion', 'instruction' with 'output'"
    )


UNREADABLE = {
    "a time out of range": pyarrow.array([2**62], pyarrow.timestamp("ms")),
    "not UTF-8": pyarrow.array([b"caf\xe9"]).view(pyarrow.string()),
}


def table_with(path, row, column, kind):
    table = pyarrow.Table.from_pylist([{name: each for name, each in row.items() if name != column}])
    pyarrow.parquet.write_table(table.append_column(column, UNREADABLE[kind]), path)
    return path


@pytest.mark.parametrize("kind", UNREADABLE)
@pytest.mark.parametrize("column", ["system", "label", "rejected", "conversations", "completion"])
def test_beside_messages_an_unused_column_may_hold_anything(tmp_path, column, kind):
    given = table_with(tmp_path / "a.parquet", {"messages": ONE, "prompt": "P"}, column, kind)
    plain = stored(tmp_path / "plain.jsonl", [{"messages": ONE}])
    assert corpus_of(given, format="Chat").tokens.tolist() == corpus_of(plain, format="Chat").tokens.tolist()


@pytest.mark.parametrize("kind", UNREADABLE)
@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"id": 1}, "messages"),
        ({"messages": ONE}, "tools"),
        ({"messages": SHARED}, "system"),
        ({"prompt": "Q"}, "completion"),
        ({"instruction": "Q", "output": "A"}, "history"),
        ({"instruction": "Q", "output": "A"}, "input"),
    ],
)
def test_a_used_value_that_cannot_be_read_is_named(tmp_path, row, column, kind):
    path = table_with(tmp_path / "a.parquet", row, column, kind)
    assert f"{path}, row 1: {column!r} cannot be read (" in fatal("BadData", corpus_of, path, format="Chat")


@pytest.mark.parametrize("column", ["input", "context", "system_prompt"])
def test_a_column_that_a_form_leaves_out_may_hold_anything(tmp_path, column):
    path = table_with(tmp_path / "a.parquet", {"prompt": "Q", "completion": "A"}, column, "not UTF-8")
    assert corpus_of(path, format="Chat").tokens.tobytes() == b"user: Q\0assistant: A\0"
