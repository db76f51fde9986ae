"""Exactly which text is learned, under templates with different habits."""

import random
import re

import pytest
from tokenizers import AddedToken

from tests.train import chats
from tests.train.chats import TOOL, answer, bracketed, call, encoded, question, result, shown, tokenizer_with
from tests.train.support import fatal

ERRAND = [question("Q"), call({"at": 1}), result("R"), answer("A")]
TWO_ROUNDS = [question("Q"), answer("A"), question("P"), answer("B")]


def learned(template, messages):
    return re.findall("⟦(.*?)⟧", shown(template, messages), re.DOTALL)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("PLAIN", ['look{"at": 1}<|end|>', "A<|end|>"]),
        ("TEXT_ARGUMENTS", ['look{"at": 1}<|end|>', "A<|end|>"]),
        ("TAGGED", ['look{"at": 1}<|end|>', "A<|end|>"]),
        ("THINKING", ['<think></think>look{"at": 1}<|end|>', "<think></think>A<|end|>"]),
        ("CHANNELS", [' to=look<|body|>{"at": 1}<|call|>', "<|body|>A<|end|>"]),
        ("INLINE_RESULTS", ['look{"at": 1}<|call|>', "A<|end|>"]),
        ("OPEN", ['look{"at": 1}<|tool|>', "A<|user|>"]),
    ],
)
def test_a_call_is_learned_through_its_stop_and_its_result_is_not(template, expected):
    assert learned(getattr(chats, template), ERRAND) == expected
    assert learned(getattr(chats, template), ERRAND[:2]) == expected[:1]


def test_only_beside_tools_is_it_learned_that_an_answer_has_no_reasoning():
    messages = [question("Q"), answer("A")]
    assert shown(chats.THINKING, messages).endswith("\n<think></think>⟦A<|end|>⟧")
    assert shown(chats.THINKING, messages, tools=[TOOL]).endswith("\n⟦<think></think>A<|end|>⟧")


def test_words_that_a_template_puts_behind_the_result_are_learned():
    text = shown(chats.INLINE_RESULTS, [question("Q"), call({}, "Well"), result("R")])
    assert text.endswith("\n⟦look{}<|call|>⟧R<|tool|>⟦Well⟧")


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("<|{{ m.role }}|>{{ m.content }}", ["A<|user|>", "B<|user|>"]),
        ("{{ m.role }}: {{ m.content }}{{ '\n\n' }}", ["A", "B\n\n\0"]),
        (
            "<|start|>{{ m.role }}<|body|>{{ m.content }}<|end|><|stop|>",
            ["A<|end|><|stop|>", "B<|end|><|stop|>"],
        ),
        ("<{{ m.role }}>{{ m.content }}</turn>", ["A</turn>", "B</turn>"]),
        ("<|{{ m.role }}|>{{ m.content }}<|end|>{{ '<|stop|>' if loop.last }}", ["A<|end|>", "B<|end|>"]),
    ],
    ids=["the next turn", "nothing", "two tokens", "plain text", "more after the last"],
)
def test_the_model_learns_to_stop_whatever_ends_a_turn(turn, expected):
    assert learned("{% for m in messages %}" + turn + "{% endfor %}", TWO_ROUNDS) == expected


@pytest.mark.parametrize("last", [answer("B", reasoning_content="Hm"), answer("<think>Hm</think>\n\nB")])
def test_reasoning_is_learned_from_where_the_prompt_ends(last):
    messages = [question("Q"), answer("<think>Old</think>\n\nA"), question("P"), last]
    assert learned(chats.THINKING, messages) == ["A<|end|>", "<think>Hm</think>B<|end|>"]
    prompted = chats.THINKING.removesuffix("{% endif %}") + "<think>{% endif %}"
    assert learned(prompted, messages) == ["A<|end|>", "Hm</think>B<|end|>"]


@pytest.mark.parametrize("header", ["{{ m.role }}: ", " {{ m.role | upper }} ", "### {{ m.role }}{{ '\n' }}"])
@pytest.mark.parametrize(
    "content", ["<think> Hm </think> A", "<think>\nHm\n</think>\nA", "<think></think> A", " A"]
)
def test_all_of_an_answer_is_learned_under_a_template_of_plain_text(header, content):
    template = "{% for m in messages %}" + header + "{{ m.content }}{{ eos_token }}{% endfor %}"
    for each in (template, template.replace("{{ eos_token", "{{ eos_token if m.role == 'assistant'")):
        assert learned(each, [question("Q"), answer(content)]) == [content + "\0"]


def test_an_end_that_the_data_has_already_is_not_added_again():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\n' }}{% endfor %}"
    assert shown(template, [question("Q"), answer("A\0")]) == "user: Q\nassistant: ⟦A\0⟧\n"


def test_tokens_that_swallow_space_end_an_answer_and_stay_out_of_its_start():
    template = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}<over>{{ '\n' }}{% endfor %}"
    tokenizer = tokenizer_with(template)
    tokenizer.add_tokens([AddedToken(each, rstrip=True, special=True) for each in ("<assistant>", "<over>")])
    row = encoded(tokenizer, [question("Q"), answer("A"), question("P"), answer(" B")])
    assert re.findall("⟦(.*?)⟧", bracketed(tokenizer, row.ids, row.learned)) == ["A<over>", "B<over>"]


def test_a_call_that_the_content_spells_out_needs_no_template_for_calls():
    spelled = '{"name": "look"}'
    template = chats.PLAIN.replace("m.tool_calls or []", "[]")
    assert learned(template, [question("Q"), call({}, spelled)]) == [spelled + "<|end|>"]


def test_a_turn_of_several_messages_is_learned_whole():
    assert learned(chats.CHANNELS, [question("Q"), call({}, reasoning_content="Hm")]) == [
        " thinks<|body|>Hm<|end|><|start|>assistant to=look<|body|>{}<|call|>"
    ]


@pytest.mark.parametrize("last_question", ["", "<|start|>assistant\nP"])
def test_a_call_with_no_header_does_not_take_an_earlier_one_for_its_own(last_question):
    header = "<|start|>{{ m.role }}\n"
    forgetful = chats.PLAIN.replace(
        header, "{% if not (m.tool_calls and loop.index > 2) %}" + header + "{% endif %}"
    )
    messages = [*TWO_ROUNDS, question(last_question), call({})]
    assert learned(forgetful, messages) == ["A<|end|>", "B<|end|>", "look{}<|end|>"]


@pytest.mark.parametrize("template", [chats.PLAIN, chats.TAGGED])
def test_an_answer_of_weight_0_is_only_context(template):
    messages = [question("Q") | {"weight": 0.0}, answer("A", weight=0), answer("B", weight=1)]
    assert "A<|end|>" in shown(template, messages)
    assert learned(template, messages) == ["B<|end|>"]


@pytest.mark.parametrize("closing", ["", "<|end|>"])
@pytest.mark.parametrize(
    ("last", "expected"), [(answer("A"), "A<|end|>"), (call({}, id="2"), "look{}<|call|>")]
)
def test_words_of_weight_0_behind_a_result_are_only_context(closing, last, expected):
    words = "{% endfor %}{{ m.content }}"
    template = chats.INLINE_RESULTS.replace(words, words + "{{ '" + closing + "' if m.content }}")
    assert learned(template, [question("Q"), call({}, "Well", weight=0), result("R"), last]) == [expected]


def test_the_last_turn_may_end_in_another_token_than_earlier_ones():
    assert learned(chats.LAST_APART, ERRAND) == ['look{"at": 1}<|end|>', "A<|stop|>"]
    assert learned(chats.LAST_APART, ERRAND[:2]) == ['look{"at": 1}<|stop|>']


def test_answers_are_found_where_marks_change_the_rendering_or_are_cut_off():
    touchy = chats.PLAIN.replace("{{ m.content }}", "{{ '!' if m.content.startswith('Q') }}{{ m.content }}")
    assert learned(touchy, ERRAND) == ['look{"at": 1}<|end|>', "A<|end|>"]
    own_tags = chats.PLAIN.replace("{{ m.content }}", "{{ m.content.split('[/THINK]')[-1] }}")
    assert learned(own_tags, [question("Q"), answer("[THINK]Hm[/THINK]A")]) == ["A<|end|>"]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (chats.PLAIN.replace("m.tool_calls or []", "[]"), ERRAND, "messages[1].tool_calls[0];"),
        (chats.TAGGED.replace("m.tool_calls or []", "[]"), ERRAND, "messages[1].tool_calls[0];"),
        (chats.CHANNELS, [answer(tool_calls=[chats.CALL] * 2)], "messages[0].tool_calls[1];"),
        (chats.PLAIN.replace("in messages", "in messages if m.role != 'tool'"), ERRAND, "role is 'tool'"),
        (chats.PLAIN.replace("in messages", "in messages[-2:]"), TWO_ROUNDS, "messages[0], whose role is"),
    ],
    ids=["calls", "calls despite tags", "a second call", "a result", "earlier turns"],
)
def test_a_template_that_would_lose_a_call_or_a_message_is_refused(template, messages, expected):
    message = fatal("BadData", shown, template, messages)
    assert message.startswith("row: the chat template leaves out") and expected in message


def test_what_training_can_do_without_is_noted():
    forgetful = tokenizer_with(chats.CHANNELS.replace("in messages", "in messages if m.role != 'system'"))
    messages = [{"role": "system", "content": "S"}, question("Q"), call({}, "Well"), result("R")]
    assert encoded(forgetful, messages, tools=[TOOL]).omissions == {
        "a system message",
        "the text beside a tool call",
        "the tools",
    }
    thoughtful = [question("Q"), answer("A", reasoning_content="Hm")] * 2
    assert encoded(tokenizer_with(chats.PLAIN), thoughtful).omissions == {"the last answer's reasoning"}
    assert not encoded(tokenizer_with(chats.THINKING), thoughtful).omissions
    assert not encoded(tokenizer_with(chats.PLAIN), messages, tools=[TOOL]).omissions


@pytest.mark.parametrize(
    "messages",
    [
        ERRAND,
        [question("Q"), call({}, "Well"), result("R")],
        [question("Q"), answer("\n A")],
        [question("Q"), answer("<think>Hm</think>\n\nA")],
    ],
    ids=["calls", "text beside calls", "space", "reasoning"],
)
@pytest.mark.parametrize("name", ["PLAIN", "THINKING", "CHANNELS", "LAST_APART"])
def test_a_long_conversation_is_rendered_no_more_often_than_a_short_one(monkeypatch, name, messages):
    tokenizer = tokenizer_with(getattr(chats, name))
    apply, renderings = tokenizer.apply_chat_template, []

    def counting(*args, **options):
        renderings[-1] += 1
        return apply(*args, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counting)
    for rounds in (2, 40):
        renderings.append(0)
        encoded(tokenizer, messages * rounds)
    assert renderings[0] == renderings[1] > 0


def random_text(rng, sign):
    """It starts and ends with `sign`, unless there is none of it."""
    inside = [
        "",
        " 語😀",
        ' "\\',
        "\n\n",
        "80417",
        "<|end|><|start|>assistant\n<|assistant|>" * (sign == "§"),
    ]
    text = sign + rng.choice(inside) + sign
    return rng.choice([text] * 4 + [f" {text}\n", f"<b>{text}", f"<result>{text}</result>", "", "<yes>"])


def random_conversation(rng):
    messages = []
    for _ in range(rng.randint(1, 3)):
        messages.append(question(random_text(rng, "§")))
        for _ in range(rng.randint(0, 2)):
            id = str(len(messages))
            thoughts = rng.choice([{}, {"reasoning_content": random_text(rng, "¤")}])
            messages.append(call({"at": random_text(rng, "¤")}, rng.choice(["", "¤"]), id, **thoughts))
            messages.append(result(random_text(rng, "§"), id))
        messages.append(answer(rng.choice(["", "<think>¤</think>"]) + random_text(rng, "¤")))
    return messages


@pytest.mark.parametrize(
    "name", ["PLAIN", "THINKING", "CHANNELS", "INLINE_RESULTS", "OPEN", "LAST_APART", "TEXT_ARGUMENTS"]
)
def test_all_that_the_assistant_says_is_learned_and_nothing_that_others_say(name):
    tokenizer, rng = tokenizer_with(getattr(chats, name)), random.Random(name)
    for _ in range(60):
        row = encoded(tokenizer, random_conversation(rng))
        text = bracketed(tokenizer, row.ids, row.learned)
        runs = re.split("[⟦⟧]", text)
        assert "§" not in "".join(runs[1::2]) and "¤" not in "".join(runs[::2]), text
