"""Parses JSON in which long objects repeat, as the records of tensors that are cut alike do in a manifest.

`json.loads` would build every piece of every tensor on every rank. The parsers that can skip a value refuse
NaN and lone surrogates, which a manifest's metadata may hold.
"""

import json
import re
from collections.abc import Callable
from typing import Any

_decode = json.JSONDecoder().raw_decode
_MARK = re.compile(r"[ \t\n\r]*([{}:,]?)[ \t\n\r]*")


def loads_sharing(text: str, field: str) -> dict[str, Any]:
    """As `json.loads` of an object. In its member `field`, objects with the same text may be one object."""
    known: dict[str, Any] = {}

    def shared(_: str, start: int) -> tuple[Any, int]:
        if not text.startswith("{", start):
            return _decode(text, start)
        # An object's text shows where it ends, so a text that is known here is the whole of this one.
        end = text.find("}", start) + 1
        if (value := known.get(text[start:end])) is None:
            value, end = _decode(text, start)
            known[text[start:end]] = value
        return value, end

    def member(key: str, start: int) -> tuple[Any, int]:
        if key == field and text.startswith("{", start):
            return _object(text, start, shared)
        return _decode(text, start)

    document, end = _object(text, 0, member)
    if end != len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    return document


def _object(text: str, at: int, value: Callable[[str, int], tuple[Any, int]]) -> tuple[dict[str, Any], int]:
    members: dict[str, Any] = {}
    mark, at = _mark(text, at, "{")
    if text.startswith("}", at):
        mark, at = _mark(text, at, "}")
    while mark != "}":
        if not text.startswith('"', at):
            raise json.JSONDecodeError("Expecting a name", text, at)
        key, at = _decode(text, at)
        members[key], at = value(key, _mark(text, at, ":")[1])
        mark, at = _mark(text, at, ",}")
    return members, at


def _mark(text: str, at: int, allowed: str) -> tuple[str, int]:
    found = _MARK.match(text, at)
    if not (found and found[1] and found[1] in allowed):
        raise json.JSONDecodeError(f"Expecting one of {allowed!r}", text, at)
    return found[1], found.end()
