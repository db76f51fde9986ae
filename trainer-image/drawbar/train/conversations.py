"""Reads rows of chat data, and brings the forms that people store into the one that templates expect."""

import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from drawbar.train import cells, dialects
from drawbar.train.rows import bad_data, checked_text, kind_of, read_shaped_rows

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
TOO_DEEP = "its lists and objects are nested too deeply"
_ARGUMENT_FIELDS = ("arguments", "args", "parameters", "input")
_LEARNING_SWITCHES = ("train", "training", "loss")  # as Axolotl and ms-swift mark an answer
_KNOWN_ROLES = (*dialects.USUAL_ROLES, "developer", "ipython", "function")


@dataclass(frozen=True)
class Conversation:
    where: str
    messages: list[Message]
    tools: Tools
    lost_tools: bool  # whether the row has some that no template can be given
    ignored: tuple[str, ...] = ()  # what else it says that training does not heed


def read_conversations(path: Path) -> Iterator[Conversation]:
    kind = kind_of(path)
    if kind == "text":
        raise bad_data(path, "format Chat needs rows, in a .jsonl or .parquet file")
    for where, row in read_shaped_rows(path, dialects.SHAPES):
        padded = kind == "parquet" or _has_padded_schemas(row.get("tools"))
        try:
            bare = {name: cells.without_padding(each) for name, each in row.items()} if padded else row
            yield conversation_of(bare, where)
        except RecursionError:
            raise bad_data(where, TOO_DEEP) from None


def conversation_of(row: dict[str, Any], where: str) -> Conversation:
    messages = [_message(each, where, name) for name, each in dialects.messages_of(row, where)]
    if not any(message["role"] == "assistant" for message in messages):
        raise bad_data(where, "no message has the role 'assistant', so there is nothing to learn")
    given_tools = cells.present(cells.parsed(row.get("tools"))) or []
    entries = cells.one_or_more_objects(given_tools)
    tools = [wrapped(each) for each in entries or [] if isinstance(function_of(each).get("name"), str)]
    # Beside no call, the field may well mean something else.
    lost = (entries is None or len(tools) < len(entries)) and any("tool_calls" in each for each in messages)
    if tools:
        _check_json(tools, where, "the tools")
    wanted = tools and not _lists_them(messages[0], tools)
    ignored = (*dialects.ignored(row), *_likely_mistakes(messages, row.get("system")))
    return Conversation(where, messages, tools if wanted else None, lost, ignored)


def _likely_mistakes(messages: list[Message], system: Any) -> Iterator[str]:
    if any(cells.parsed(each.get("train_detail")) for each in messages):
        yield "an answer is learned whole or not at all, so 'train_detail' is left out"
    if isinstance(system, str) and system.strip() and messages[0]["role"] not in ("system", "developer"):
        yield "the field 'system' is left out beside 'messages'"
    if any(each["role"] not in _KNOWN_ROLES for each in messages):
        yield "a role other than system, user, assistant and tool is rendered as written, and not learned,"
    said = ("content", "tool_calls", *REASONING_FIELDS)
    if any(is_learned(each) and not any(map(each.get, said)) for each in messages):
        yield "an empty answer teaches the model to stop at once"


def is_learned(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def function_of(entry: dict[str, Any]) -> dict[str, Any]:
    """The part of a tool or a call that has its name. Some data leaves out the wrapping around it."""
    function = entry.get("function")
    return function if isinstance(function, dict) else entry


def wrapped(entry: dict[str, Any]) -> dict[str, Any]:
    if function_of(entry) is not entry:
        return entry
    outside = {"id": entry["id"]} if "id" in entry else {}
    function = {key: value for key, value in entry.items() if key not in ("id", "type")}
    return outside | {"type": "function", "function": function}


def changed_call(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    function = function_of(call)
    return call | (changes if function is call else {"function": function | changes})


def _message(given: Message, where: str, name: str) -> Message:
    message = {key: value for key, value in given.items() if cells.present(value) is not None}
    for field in (*REASONING_FIELDS, "weight"):
        # Tables fill their gaps so. Given empty reasoning, a template would not look for it in the content.
        if message.get(field) == "":
            del message[field]
    old_call = cells.parsed(message.get("function_call"))
    if (any(old_call.values()) if isinstance(old_call, dict) else old_call) and not message.get("tool_calls"):
        raise bad_data(where, f"{name}.function_call is an older form: write it as tool_calls")
    calls = cells.objects(cells.parsed(message.get("tool_calls")) or [])
    if calls is None:
        raise bad_data(where, f"{name}.tool_calls must be a list of objects")
    message.pop("tool_calls", None)
    if calls:
        message.setdefault("content", "")
        message["tool_calls"] = [
            _call(each, where, f"{name}.tool_calls[{n}]") for n, each in enumerate(calls)
        ]
    if isinstance(message.get("content"), list):
        message["content"] = _joined_parts(message["content"], where, name)
    for field in ("role", "content"):
        if field not in message:
            raise bad_data(where, f"{name} has no {field}")
        checked_text(message[field], where, f"{name}.{field}")
    _check_role(message["role"], where, name)
    return _weighted(message, where, name) if message["role"] == "assistant" else message


def _weighted(answer: Message, where: str, name: str) -> Message:
    if "weight" in answer:
        answer["weight"] = cells.parsed(answer["weight"])
        if answer["weight"] not in (0, 1):
            raise bad_data(where, f"{name}.weight must be the number 0 or 1")
    for switch in _LEARNING_SWITCHES:
        if switch in answer and cells.is_false(answer[switch]):
            answer["weight"] = 0
    return answer


def _call(call: dict[str, Any], where: str, name: str) -> dict[str, Any]:
    function = function_of(call)
    checked_text(function.get("name"), where, f"the name in {name}")
    arguments: Any = next((function[field] for field in _ARGUMENT_FIELDS if function.get(field)), {})
    _check_json(arguments, where, f"the arguments in {name}")
    parsed = cells.parsed(arguments) or {}
    return changed_call(call, arguments=parsed if isinstance(parsed, dict) else arguments)


def _joined_parts(parts: list[Any], where: str, name: str) -> str:
    for index, part in enumerate(parts):
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise bad_data(where, f'{name}.content[{index}] must be text: {{"type": "text", "text": "..."}}')
    return "".join(part["text"] for part in parts)


def _check_role(role: str, where: str, name: str) -> None:
    """Templates may have roles of their own. But most would render `Assistant`, and it would go unlearned."""
    if role not in dialects.USUAL_ROLES:
        meant = re.sub(r"\W", "", unicodedata.normalize("NFKC", role)).lower()
        if meant in dialects.USUAL_ROLES:
            raise bad_data(where, f"{name}.role is {role[:40]!r}: write {meant!r}")


def _check_json(value: Any, where: str, name: str) -> None:
    """Arrow reads text such as "2024-05-01" as a time, and how it was written is then lost."""

    def refuse(found: object) -> NoReturn:
        problem = f"{name} hold a value of type {type(found).__name__}, which JSON lacks"
        raise bad_data(where, f"{problem}: store them as JSON text")

    json.dumps(value, default=refuse, skipkeys=True)


def _lists_them(first: Message, tools: list[dict[str, Any]]) -> bool:
    """Some data has its tools in the system message too, and a template would add them a second time."""
    if first["role"] != "system":
        return False
    listed = re.findall(r"""["']name["']\s*:\s*["']([^"']+)""", first["content"])
    return all(function_of(tool)["name"] in listed for tool in tools)


def _has_padded_schemas(tools: Any) -> bool:
    """JSON that was exported from a table keeps its padding. No true schema has null for a parameter."""
    for tool in tools if isinstance(tools, list) else ():
        match function_of(tool) if isinstance(tool, dict) else None:
            case {"parameters": {"properties": dict(properties)}} if None in properties.values():
                return True
    return False
