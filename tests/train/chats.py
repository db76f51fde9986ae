"""Conversations with tools and reasoning, and small templates with the habits of well-known ones."""

import itertools

import numpy as np

from drawbar.train.chat import encode_conversations
from drawbar.train.conversations import conversation_of
from drawbar.train.tokenizer import load_tokenizer

TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "Oslo"}}}
SPECIAL = "<|start|> <|end|> <|call|> <|body|> <|stop|> <|user|> <|assistant|> <|tool|> <|system|>"

_TOOLS = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
_CALLS = (
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
)
_PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"

PLAIN = (
    _TOOLS
    + "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    + _CALLS
    + "<|end|>{{ '\n' }}{% endfor %}"
    + _PROMPT
)
# As Qwen3: thoughts, from a field or from the text, are kept only after the last question.
THINKING = (
    "{% set last = namespace(at=0) %}{% for m in messages %}"
    "{% if m.role == 'user' and not m.content.endswith('</result>') %}"
    "{% set last.at = loop.index %}{% endif %}"
    "{% endfor %}{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}{% set cut = m.content.rpartition('</think>') %}"
    "{% if loop.index > last.at %}<think>{{ m.reasoning_content or cut[0].replace('<think>', '') }}</think>"
    "{% endif %}{{ cut[2].lstrip() }}"
    + _CALLS
    + "{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}"
    + _PROMPT
)
# As gpt-oss: a turn is several messages, a call has its own end, and a result must follow a call.
CHANNELS = (
    "{% set called = namespace(name=none) %}{% for m in messages %}"
    "{% if m.reasoning_content %}<|start|>assistant thinks<|body|>{{ m.reasoning_content }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}{% set called.name = f.name %}"
    "<|start|>assistant to={{ f.name }}<|body|>{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' %}"
    "{% if not called.name %}{{ raise_exception('a result with no call') }}{% endif %}"
    "<|start|>{{ called.name }}<|body|>{{ m.content | tojson }}<|end|>"
    "{% else %}<|start|>{{ m.role }}<|body|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# As Gemma 4: results stand within the assistant's turn, and only if there was a call.
INLINE_RESULTS = (
    "{% for m in messages if m.role != 'tool' %}"
    "{% if not (loop.previtem and loop.previtem.tool_calls) %}<|start|>{{ m.role }}\n{% endif %}"
    "{% if m.tool_calls %}" + _CALLS + "<|call|>"
    "{% for r in messages if r.role == 'tool' and r.tool_call_id == m.tool_calls[0].id %}"
    "{{ r.content }}<|tool|>{% endfor %}{{ m.content }}"
    "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|start|>assistant\n{% endif %}"
)
# As GLM: only the start of the next turn ends one.
OPEN = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}" + _CALLS + "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# As OLMo 3: a last answer has an end of its own.
LAST_APART = PLAIN.replace(
    "<|end|>{{ '\n' }}", "{{ '<|stop|>' if loop.last and m.role == 'assistant' else '<|end|>\n' }}"
)
# As DeepSeek V3.
TEXT_ARGUMENTS = PLAIN.replace("c.function.arguments | tojson", "'' + c.function.arguments")
TAGGED = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    + _CALLS
    + "<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    + _PROMPT
)


def question(content):
    return {"role": "user", "content": content}


def answer(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


def call(arguments, content="", id="1", **fields):
    function = {"name": "look", "arguments": arguments}
    return answer(content, tool_calls=[{"id": id, "type": "function", "function": function}], **fields)


def result(content, id="1"):
    return {"role": "tool", "tool_call_id": id, "content": content}


def tokenizer_with(template):
    """One token for each byte, so that a test sees exactly where the loss starts and ends."""
    tokenizer = load_tokenizer(None)
    tokenizer.add_tokens(SPECIAL.split(), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def encoded(tokenizer, messages, **fields):
    (row,) = encode_conversations(tokenizer, [conversation_of({"messages": messages, **fields}, "row")])
    return row


def bracketed(tokenizer, ids, learned):
    """The text, with what is learned between ⟦ and ⟧."""
    runs = itertools.groupby(zip(np.asarray(ids).tolist(), learned, strict=True), lambda pair: pair[1])
    texts = ((tokenizer.decode([token for token, _ in run]), taught) for taught, run in runs)
    return "".join(f"⟦{text}⟧" if taught else text for text, taught in texts)


def shown(template, messages, **fields):
    tokenizer = tokenizer_with(template)
    row = encoded(tokenizer, messages, **fields)
    return bracketed(tokenizer, row.ids, row.learned)
