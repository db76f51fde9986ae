"""Finds the messages in a row of chat data, in each of the forms that data sets are published in."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from drawbar.train import cells
from drawbar.train.rows import Row, Shape, bad_data, checked_text, require_readable

Named = tuple[str, dict[str, Any]]  # a message, and what an error calls it

_VERDICTS = ("label", "kto_tag")
_BESIDE = ("tools", "system", "rejected", *_VERDICTS)
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_PROMPT_PARTS = ("input", "context", "system_prompt")
# Beside `messages`, they are most often what those were made from.
_HEEDED_PARTS = {"messages": _PROMPT_PARTS, "instruction": ("input",)}
_OTHERS = (*_BESIDE, *_PROMPT_PARTS)
SHAPES = (
    Shape(["messages"], _BESIDE, _MEDIA),
    Shape(["conversations"], _OTHERS, _MEDIA),
    Shape(["conversation"], _OTHERS, _MEDIA),
    Shape(["prompt", "completion"], _OTHERS, _MEDIA),
    Shape(["instruction", "output"], ["history", *_OTHERS], _MEDIA),
)
_USED = {
    shape.required[0]: [name for name in (*shape.required, *shape.optional) if name not in _PROMPT_PARTS]
    for shape in SHAPES
}
USUAL_ROLES = ("system", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_ROLES = {role: role for role in USUAL_ROLES} | _SHAREGPT_ROLES
# Also those that are cut short or in Python's quotes, which must be refused and not learned as they stand.
_MESSAGES_AS_TEXT = re.compile(
    rf"""\s*(\[\s*)?\{{.*?["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.DOTALL
)
# A record of a person has a role too, but neither of these.
_WORDS_OR_ANSWER = re.compile(r"""["'](content|value)["']\s*:|:\s*["'](assistant|gpt|function_call)["']""")


def messages_of(row: Row, where: str) -> list[Named]:
    field = _first_field(row)
    require_readable(row, (field, "tools"), where)
    if field == "messages":
        listed = _objects(row.get(field), where, field)
        if all(_has_role(message) for _, message in listed):
            return listed  # in the usual form, the fields beside it may mean anything
    require_readable(row, _USED[field], where)
    _refuse_preferences(row, where)
    if field == "prompt":
        messages = _completed(row, where)
    elif field == "instruction":
        messages = [*_history(row, where), *_instructed(row, where)]
    else:
        messages = _listed(row[field], where, field)
    if not (system := _optional_text(row, "system", where)):
        return messages
    if messages and messages[0][1].get("role") == "system":
        if messages[0][1].get("content") != system:
            raise bad_data(where, f"system and {messages[0][0]} are different system messages: keep one")
        return messages
    return [_said("system", system, where, "system"), *messages]


def ignored(row: Row) -> tuple[str, ...]:
    """What the row says that training does not heed, though its author likely meant it to."""
    # A label of 0 may also be the number of a class, so it is not refused.
    verdicts = [name for name in _VERDICTS if cells.is_false(row.get(name))]
    parts = _filled(row, _PROMPT_PARTS)
    heeded = _HEEDED_PARTS.get(_first_field(row), ()) if parts else ()
    return (
        *(f"only text is trained on, so {name!r} is left out" for name in _filled(row, _MEDIA)),
        *(f"the answers are learned though {name!r} is false or 0" for name in verdicts),
        *(f"the field {name!r} is left out" for name in parts if name not in heeded),
    )


def _filled(row: Row, names: Sequence[str]) -> list[str]:
    return [name for name in names if name in row and cells.present(row[name])]


def _first_field(row: Row) -> str:
    """A table that joins several data sets has the columns of all, and fills those of one in each row."""
    fitting = (shape.required for shape in SHAPES if shape.fits(row))
    unanswered = []
    for fields in fitting:
        if cells.present(row[fields[-1]]):
            return fields[0]
        unanswered.append(fields[0])
    return max(unanswered, key=lambda name: bool(cells.present(row[name])), default="messages")


def _refuse_preferences(row: Row, where: str) -> None:
    marks = [f"{name} is false" for name in _VERDICTS if row.get(name) is False]
    if cells.present(row.get("rejected")):
        marks.append("it has a rejected answer")
    if marks:
        raise bad_data(where, f"{marks[0]}, as in preference data: give only the answers to learn")


def _objects(value: Any, where: str, field: str) -> list[Named]:
    messages = cells.objects(value)
    if messages is None:
        raise bad_data(where, f"{field} must be a list of objects, each with a role and content")
    return [(f"{field}[{index}]", each) for index, each in enumerate(messages)]


def _listed(value: Any, where: str, field: str) -> list[Named]:
    return [_with_role(each, where, name) for name, each in _objects(value, where, field)]


def _has_role(message: dict[str, Any]) -> bool:
    return cells.present(message.get("role")) is not None


def _with_role(message: dict[str, Any], where: str, name: str) -> Named:
    """ShareGPT says `from` and `value`. Some copies rename those fields, and keep its words for the roles."""
    if _has_role(message):
        who, what = "role", "content"
        if message[who] not in list(_SHAREGPT_ROLES):  # it may be of any type
            return name, message
    elif "from" in message:
        who, what = "from", "value"
    else:
        return name, message
    speaker = checked_text(message[who], where, f"{name}.{who}")
    if speaker not in _ROLES:
        raise bad_data(where, f"{name}.from is {speaker[:40]!r}, and must be one of {', '.join(_ROLES)}")
    rest = {key: each for key, each in message.items() if key not in (who, what)}
    rest["role"], value = _ROLES[speaker], cells.present(message.get(what))
    if speaker == "function_call":
        if not (calls := cells.one_or_more_objects(cells.parsed(value))):
            raise bad_data(where, f"{name}.{what} must be a call in JSON, or a list of them")
        return name, rest | {"tool_calls": calls}
    if value is None and rest.get("tool_calls"):
        return name, rest
    return name, rest | {"content": checked_text(value, where, f"{name}.{what}")}


def _completed(row: Row, where: str) -> list[Named]:
    prompt, completion = row["prompt"], row["completion"]
    if not _holds_messages(prompt):
        # This completion is never taken for messages in JSON text: writing JSON may be the task.
        asked, is_listed = [_said("user", prompt, where, "prompt")], isinstance(completion, list)
    else:
        asked = [(name, _unlearned(each)) for name, each in _listed(prompt, where, "prompt")]
        if asked and asked[-1][1].get("role") == "assistant":
            raise bad_data(where, "prompt ends with the start of an answer: move it into completion")
        is_listed = _holds_messages(completion)
    if not is_listed:
        return [*asked, _said("assistant", completion, where, "completion")]
    answered = _listed(completion, where, "completion")
    if answered and answered[0][1].get("role") == "user":
        raise bad_data(where, "completion starts with a question: give the whole row as messages")
    return [*asked, *answered]


def _holds_messages(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_MESSAGES_AS_TEXT.match(value) and _WORDS_OR_ANSWER.search(value))
    return isinstance(value, list)


def _unlearned(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"weight": 0} if message.get("role") == "assistant" else message


def _instructed(row: Row, where: str) -> list[Named]:
    require_readable(row, ["input"], where)
    parts = checked_text(row["instruction"], where, "instruction"), _optional_text(row, "input", where)
    question = _said("user", "\n\n".join(filter(None, parts)), where, "instruction")
    return [question, _said("assistant", row["output"], where, "output")]


def _history(row: Row, where: str) -> Iterator[Named]:
    pairs = cells.present(cells.parsed(row.get("history"))) or []
    if not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        raise bad_data(where, "history must be a list of pairs, each a question and its answer")
    for index, (question, answer) in enumerate(pairs):
        yield _said("user", question, where, f"history[{index}][0]")
        yield _said("assistant", answer, where, f"history[{index}][1]")


def _said(role: str, text: Any, where: str, name: str) -> Named:
    return name, {"role": role, "content": checked_text(text, where, name)}


def _optional_text(row: Row, field: str, where: str) -> str:
    value = cells.present(row.get(field))
    return "" if value is None else checked_text(value, where, field)
