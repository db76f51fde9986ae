"""What a chat template refuses is found in the first reading."""

from unittest.mock import Mock

import pytest

from drawbar.train.conversations import conversation_of
from drawbar.train.renderer import Renderer
from drawbar.train.screening import Screen
from tests.train.chats import CHANNELS, PLAIN, TOOL, answer, call, question, result, tokenizer_with
from tests.train.support import CHATML, chat, chat_corpus, fatal

ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index is odd) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + PLAIN
)
NEEDS_IDS = (
    "{% for m in messages %}{% for c in m.tool_calls or [] if not c.id %}"
    "{{ raise_exception('no id') }}{% endfor %}{% endfor %}" + PLAIN
)
Q, A, C = question("Hi"), answer("Hello"), call({"at": "Oslo"})
UNNAMED = {"name": "look", "arguments": {"at": "Rome"}}


@pytest.mark.parametrize(
    ("template", "usual", "odd"),
    [
        pytest.param(ALTERNATING, [Q, A, Q, A], [Q, A, Q, Q, A], id="two questions"),
        pytest.param(ALTERNATING, [Q, A, Q, A], [A, Q, A], id="an answer first"),
        pytest.param(CHATML, [Q, A], [Q, C], id="a call"),
        pytest.param(CHANNELS, [Q, C, result("1"), A], [Q, result("1"), A], id="a result with no call"),
        pytest.param(CHANNELS, [Q, C], [Q, answer(tool_calls=C["tool_calls"] * 2)], id="two calls"),
        pytest.param(PLAIN, [Q, C], [Q, call("at Oslo")], id="arguments that are no object"),
        pytest.param(NEEDS_IDS, [Q, C], [Q, answer(tool_calls=[UNNAMED])], id="a call with no id"),
    ],
)
def test_an_odd_last_row_is_refused_before_any_is_tokenized(tmp_path, monkeypatch, template, usual, odd):
    monkeypatch.setattr("drawbar.train.corpus.load_tokenizer", lambda _: tokenizer_with(template))
    monkeypatch.setattr(
        "drawbar.train.tokenizing.write_conversations", lambda *_: pytest.fail("it tokenized")
    )
    rows = [{"messages": usual}] * 40 + [{"messages": odd}]
    assert "chat.jsonl, line 41: " in fatal("BadData", chat_corpus, tmp_path, rows)


class Counting(Renderer):
    count = 0

    def render(self, conversation):
        self.count += 1
        return super().render(conversation)


def renderings(rows):
    renderer = Counting(tokenizer_with(PLAIN))
    conversations = [conversation_of(row, "row") for row in rows]
    assert list(Screen(renderer).checked(conversations)) == conversations
    return renderer.count


def test_rows_that_differ_in_words_and_length_are_not_rendered():
    assert renderings(chat(*[f"Say {n}", f"{n}"] * (1 + n % 9)) for n in range(200)) == 2


def test_endless_roles_are_not_all_rendered(monkeypatch):
    monkeypatch.setattr("drawbar.train.screening._MOST_TRAITS", 20)
    assert renderings({"messages": [Q | {"role": f"speaker {n}"}, A]} for n in range(200)) == 10


@pytest.mark.parametrize("fault", [MemoryError(), OSError(5, "Input/output error")], ids=repr)
@pytest.mark.parametrize("tools", [None, [TOOL]], ids=["plain", "with tools"])
def test_a_fault_of_the_machine_is_no_refusal(monkeypatch, fault, tools):
    tokenizer = tokenizer_with(PLAIN)
    monkeypatch.setattr(tokenizer, "apply_chat_template", Mock(side_effect=fault))
    with pytest.raises(type(fault)):
        Renderer(tokenizer).render(conversation_of({"messages": [Q, A], "tools": tools}, "row"))
