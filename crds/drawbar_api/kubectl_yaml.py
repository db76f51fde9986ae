"""YAML with the meaning that kubectl gives it.

kubectl's parser is a port of libyaml, so libyaml reads the syntax here. But its plain scalars follow
neither YAML 1.1 nor 1.2: `3e-4` is a number, `yes` is true, and `1:30` and dates are text. It then
writes JSON, which makes every key text and `1.0` an integer.
"""

import base64
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import yaml

# A few hundred bytes of aliases can stand for billions of values.
_MOST_ALIASED_VALUES = 1_000_000
_DEEPEST = 100

_TAG = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]{1,16}|0[oO]?[0-7]{1,22}|0[bB][01]{1,64}|0|[1-9][0-9]{0,18})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_WORDS = {
    spelling: value
    for value, words in [(True, "y yes on true"), (False, "n no off false"), (None, "~ null")]
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"": None}


class YamlError(ValueError):
    """The message starts with the line."""


def as_in_json(number: float) -> float:
    """Go writes a whole number with no point, and the API server then takes it for an integer."""
    return int(number) if number.is_integer() and abs(number) < 2**63 else number


def load_all(text: str) -> list[Any]:
    events = yaml.parse(text, Loader=getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    try:
        return [
            _Document(events).value(next(events)) for e in events if isinstance(e, yaml.DocumentStartEvent)
        ]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise YamlError(f"line {line}: {error.problem} {error.context or ''}".strip()) from None
    except yaml.reader.ReaderError as error:
        raise YamlError(f"byte {error.position}: {error.reason}") from None


class _Document:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        # Each anchor's value, and how many values that is made of.
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0
        self._aliased = 0

    def value(self, event: Any, depth: int = 0) -> Any:
        if depth > _DEEPEST:
            raise _error(event, f"nested more than {_DEEPEST} deep")
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        before = self._values
        self._values += 1
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.value(item, depth + 1) for item in self._until_end()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise _error(event, f"*{event.anchor} names no anchor that is complete by then")
        value, size = self._anchors[event.anchor]
        self._values += size
        self._aliased += size
        if self._aliased > _MOST_ALIASED_VALUES:
            raise _error(event, f"aliases stand for more than {_MOST_ALIASED_VALUES:,} values")
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        """Whatever comes later wins, be it a repeated key or a merge."""
        mapping: dict[str, Any] = {}
        for event in self._until_end():
            key, value = self.value(event, depth), self.value(next(self._events), depth)
            if key == "<<" and not getattr(event, "style", None):
                for merged in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(merged, dict):
                        raise _error(event, "<< takes a mapping or a list of them")
                    mapping |= merged
            elif key is None or isinstance(key, list | dict):
                raise _error(event, "a key must be text (is this a template with {{ }} left in it?)")
            else:
                mapping[key if isinstance(key, str) else json.dumps(key)] = value
        return mapping


def _scalar(event: Any) -> Any:
    text: str = event.value
    if event.tag == f"{_TAG}binary":
        try:
            return base64.b64decode(text).decode(errors="replace")
        except ValueError:
            raise _error(event, "!!binary needs base64") from None
    typed = event.tag in (f"{_TAG}int", f"{_TAG}float", f"{_TAG}bool", f"{_TAG}null")
    if not typed and (event.tag or event.style):
        return text
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789":
        return text
    if _NOT_FINITE.fullmatch(text):
        raise _error(event, f"{text} is not a number that JSON can hold")
    digits = text.replace("_", "")
    if _INTEGER.fullmatch(digits):
        return int(digits, 8 if re.fullmatch("[-+]?0[0-7]+", digits) else 0)
    if _FLOAT.fullmatch(digits) and math.isfinite(number := float(digits)):
        return as_in_json(number)
    return text


def _error(event: Any, problem: str) -> YamlError:
    return YamlError(f"line {event.start_mark.line + 1}: {problem}")
