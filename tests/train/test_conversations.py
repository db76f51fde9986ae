"""Chat data with tools, in the forms that people store it."""

import datetime
import decimal
import json
import math

import pyarrow
import pyarrow.parquet
import pytest

from drawbar.train import corpus as corpus_module
from tests.train import chats
from tests.train.chats import TOOL, answer, call, encoded, question, result, shown, tokenizer_with
from tests.train.formats import stored
from tests.train.support import CHATML, chat, chat_corpus, corpus_of, fatal, save_tokenizer, written

OTHER_TOOL = {"type": "function", "function": {"name": "add", "description": "Sums"}}
ROWS = [
    {"messages": [question("Q"), call({"at": "Tromsø"}), result("R"), answer("A")], "tools": [TOOL]},
    {"messages": [question("P"), call({"far": True})], "tools": [TOOL, OTHER_TOOL]},
    {"messages": [question("Hi"), answer("Hej")]},
]


def changed_messages(change, change_tool=dict):
    return [
        {"messages": [*map(change, row["messages"])], "tools": [*map(change_tool, row.get("tools", []))]}
        for row in ROWS
    ]


def bare_calls(message):
    """As LangChain writes them."""
    calls = [
        {"name": "look", "args": each["function"]["arguments"]} for each in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls}


def changed_arguments(change):
    def changed(message):
        calls = message.get("tool_calls")
        return call(change(calls[0]["function"]["arguments"])) if calls else message

    return changed_messages(changed)


FORMS = {
    "as is": ROWS,
    "arguments as text": changed_arguments(lambda arguments: json.dumps(arguments, separators=(",", ":"))),
    "null content": changed_messages(lambda each: each | {"content": each["content"] or None}),
    "empty calls": changed_messages(lambda each: {"tool_calls": []} | each),
    "calls as text": changed_messages(
        lambda each: each | {"tool_calls": json.dumps(each.get("tool_calls", []))}
    ),
    "content in parts": changed_messages(
        lambda each: each | {"content": [{"type": "text", "text": letter} for letter in each["content"]]}
    ),
    "gaps as NaN": changed_messages(lambda each: {"weight": math.nan} | each),
    "gaps as empty text": changed_messages(lambda each: {"weight": "", "function_call": ""} | each),
    "an empty call of the older form": changed_messages(
        lambda each: {"function_call": {"name": "", "arguments": None}} | each
    ),
    "bare calls and tools": changed_messages(bare_calls, lambda tool: tool["function"]),
    "each message as text": changed_messages(json.dumps),
    "columns as text": [{key: json.dumps(value) for key, value in row.items()} for row in ROWS],
}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tokens(tmp_path, form, suffix):
    corpus = corpus_of(stored(tmp_path / f"a.{suffix}", FORMS[form]), format="Chat", length=400)
    first, second = (
        '{"name": "look", "arguments": {"at": "Tromsø"}}',
        '{"name": "look", "arguments": {"far": true}}',
    )
    assert corpus.tokens.tobytes().decode().split("\0") == [
        *(f"tools: {json.dumps([TOOL])}", "user: Q", f"assistant: {first}", "tool: R", "assistant: A"),
        *(f"tools: {json.dumps([TOOL, OTHER_TOOL])}", "user: P", f"assistant: {second}"),
        *("user: Hi", "assistant: Hej", ""),
    ]
    assert corpus.tokens[corpus.learned].tobytes().decode() == f"{first}\0A\0{second}\0Hej\0"


def test_a_parquet_map_holds_arguments(tmp_path):
    text = pyarrow.string()
    calls = pyarrow.list_(pyarrow.struct({"name": text, "arguments": pyarrow.map_(text, text)}))
    schema = pyarrow.schema({"messages": pyarrow.list_(pyarrow.struct({"role": text, "tool_calls": calls}))})
    row = {"messages": [answer(tool_calls=[{"name": "look", "arguments": [("at", "Oslo")]}])]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row], schema), tmp_path / "a.parquet")
    assert b'"arguments": {"at": "Oslo"}' in corpus_of(tmp_path / "a.parquet", format="Chat").tokens.tobytes()


def test_json_that_was_exported_from_a_table_gives_the_same_tokens(tmp_path):
    def row(name):
        tool = {"name": "look", "parameters": {"properties": {name: {"type": "string"}}}}
        return {"messages": [question("Q"), call({name: "Oslo"})], "tools": [tool]}

    rows = [row("at"), row("near")]
    exported = stored(tmp_path / "exported.jsonl", pyarrow.Table.from_pylist(rows).to_pylist())
    assert '"near": null' in exported.read_text()
    clean = corpus_of(stored(tmp_path / "clean.jsonl", rows), format="Chat", length=400)
    assert corpus_of(exported, format="Chat", length=400).tokens.tobytes() == clean.tokens.tobytes()


@pytest.mark.parametrize("value", [datetime.datetime(2024, 5, 1), decimal.Decimal("1.5"), b"x"])
def test_a_parquet_value_that_json_lacks_is_refused_only_where_it_would_be_learned(tmp_path, value):
    def read(message, **fields):
        rows = [{"messages": [question("Q"), message], **fields}]
        return corpus_of(stored(tmp_path / "a.parquet", rows), format="Chat", length=400)

    problem = f"hold a value of type {type(value).__name__}, which JSON lacks: store them as JSON text"
    in_call = fatal("BadData", read, call({"on": [value]}))
    assert in_call.endswith(f"row 1: the arguments in messages[1].tool_calls[0] {problem}")
    in_tools = fatal("BadData", read, call({"at": 1}), tools=[{"name": "look", "default": value}])
    assert in_tools.endswith(f"row 1: the tools {problem}")
    assert read(answer("A", sent=value)).tokens.tobytes() == b"user: Q\0assistant: A\0"


@pytest.mark.parametrize("calls", [[], "[]", "", None])
def test_an_empty_list_of_calls_does_not_excuse_a_missing_answer(calls):
    messages = [question("Q"), {"role": "assistant", "text": "A", "tool_calls": calls}]
    assert fatal("BadData", shown, chats.PLAIN, messages) == "row: messages[1] has no content"


def test_a_null_argument_in_json_is_kept():
    assert '⟦look{"at": null}<|end|>⟧' in shown(chats.PLAIN, [question("Q"), call({"at": None})])


def test_arguments_that_are_no_json_are_kept_only_where_the_template_takes_text():
    messages = [question("Q"), call("print(1)")]
    assert "⟦lookprint(1)<|end|>⟧" in shown(chats.TEXT_ARGUMENTS, messages)
    message = fatal("BadData", shown, chats.PLAIN, messages)
    assert message == "row: the arguments in messages[1].tool_calls[0] must be a JSON object"


def test_half_a_surrogate_pair_in_arguments_is_named():
    assert "surrogate" in fatal("BadData", shown, chats.PLAIN, [question("Q"), call({"at": "\ud83d"})])


def test_tools_are_not_repeated_after_a_system_message_that_lists_them():
    def with_system(text):
        return shown(chats.PLAIN, [{"role": "system", "content": text}, answer("A")], tools=[TOOL])

    assert with_system(f"Your tools: {json.dumps(TOOL)}").count('"look"') == 1
    assert with_system("Use the tool 'look' first").count('"look"') == 1


@pytest.mark.parametrize("tools", ["hammer", ["saw"], [{"id": 3}], "", "[]", "null", math.nan, None])
def test_beside_no_call_a_tools_field_may_mean_something_else(tools):
    messages = chat("Q", "A")["messages"]
    assert shown(chats.PLAIN, messages, tools=tools) == shown(chats.PLAIN, messages)


@pytest.mark.parametrize(
    ("tools", "given", "lost"),
    [
        (TOOL, True, False),
        ("null", False, False),
        (["look"], False, True),
        ("[{", False, True),
        ([TOOL, {"type": "code_interpreter"}], True, True),
        ([OTHER_TOOL], False, True),
    ],
)
def test_tools_that_a_template_cannot_take_are_counted_and_the_row_is_learned(tools, given, lost):
    picky = "{% for tool in tools or [] %}{{ tool.function.parameters.type }}{% endfor %}" + chats.PLAIN
    tokenizer = tokenizer_with(picky)
    row = encoded(tokenizer, [question("Q"), call({})], tools=tools)
    assert ("<|start|>tools" in tokenizer.decode(row.ids)) == given
    assert row.omissions == ({"the tools"} if lost else set())


def test_a_bare_call_is_wrapped_only_for_a_template_that_needs_it():
    messages = [question("Q"), answer(tool_calls=[{"name": "look", "arguments": "null"}])]
    for template in (chats.PLAIN, chats.PLAIN.replace("c.function.", "c.")):
        assert "⟦look{}<|end|>⟧" in shown(template, messages)


def test_empty_reasoning_is_none():
    template = chats.PLAIN.replace("{{ m.content", "{{ 'Hm' if m.reasoning_content is string }}{{ m.content")
    assert shown(template, [answer("A", reasoning_content="")]) == shown(template, [answer("A")])


def test_rows_with_tools_get_the_template_for_tools_and_an_edit_of_it_is_seen(tmp_path):
    folder = tmp_path / "tokenizer"
    tokenizer = tokenizer_with({"default": chats.OPEN, "tool_use": chats.PLAIN})
    tokenizer.save_pretrained(folder)
    path = stored(tmp_path / "a.jsonl", ROWS[1:])

    def text():
        return tokenizer.decode(corpus_of(path, format="Chat", tokenizer=folder, length=400).tokens.tolist())

    assert text().startswith("<|start|>tools") and text().endswith("\n<|user|>Hi<|assistant|>Hej<|user|>")
    written(folder / "additional_chat_templates/tool_use.jinja", "Edited" + chats.PLAIN)
    assert text().startswith("Edited<|start|>tools")


def test_omissions_are_counted_once_with_the_first_line(tmp_path, caplog):
    rows = [chat("Q", "A"), *[chat("Q", "A") | {"tools": [TOOL]}] * 2]
    chat_corpus(tmp_path, rows, tokenizer=save_tokenizer(tmp_path / "tokenizer", template=CHATML))
    where = f"{tmp_path}/chat.jsonl, line 2"
    assert caplog.messages == [
        f"the chat template leaves out the tools in 2 of 3 conversations, first at {where}"
    ]


def test_tokens_that_an_earlier_release_cached_are_made_again(tmp_path, monkeypatch):
    path = stored(tmp_path / "a.jsonl", ROWS)
    with monkeypatch.context() as earlier:
        earlier.setitem(corpus_module._VERSIONS, "Chat", 1)
        stale = corpus_of(path, format="Chat").folder
    assert corpus_of(path, format="Chat").folder != stale
