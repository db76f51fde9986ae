"""Finds where a template puts each part of each message, by rendering them again with a mark in each."""

import re
from dataclasses import dataclass
from typing import Literal

from drawbar.train.chat_template import Template
from drawbar.train.conversations import REASONING_FIELDS, Conversation, Message, changed_call, function_of

Kind = Literal["reasoning", "words", "call"]

_END_OF_THOUGHTS = "</think>"
# Digits come through any escaping or change of case.
_MARK = "804172635190"
_NUMBERED_MARK = re.compile(rf"{_MARK}(\d{{8}})")
# Templates look for tags at the start of a text, so the mark goes behind them.
_LEADING_TAGS = re.compile(r"(?:\s|<[^<>\s]{1,40}>)*")


@dataclass
class Part:
    kind: Kind
    text: str
    marked_at: int  # within `text`
    shown: bool = False
    position: int | None = None  # of the mark in the rendering; unknown if the marks changed anything else


def trace(template: Template, conversation: Conversation, text: str) -> list[list[Part]]:
    """The parts of each message. `text` is the conversation as the template renders it."""
    marker = _Marker()
    messages = [marker.marked(message) for message in conversation.messages]
    between = _NUMBERED_MARK.split(template.render(messages, conversation.tools))
    undisturbed = "".join(between[::2]) == text
    position = 0
    for before, number in zip(between[::2], map(int, between[1::2]), strict=False):
        position += len(before)
        if number < len(marker.parts) and not (part := marker.parts[number]).shown:
            part.shown, part.position = True, position if undisturbed else None
    return marker.by_message


class _Marker:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.by_message: list[list[Part]] = []

    def marked(self, message: Message) -> Message:
        self.by_message.append([])
        if message["role"] != "assistant":
            return message | {"content": self._mark("words", message["content"])}
        changes: Message = {
            field: self._mark("reasoning", message[field])
            for field in REASONING_FIELDS
            if isinstance(message.get(field), str)
        }
        thoughts, divider, words = message["content"].rpartition(_END_OF_THOUGHTS)
        changes["content"] = self._mark("reasoning", thoughts) + divider + self._mark("words", words)
        if "tool_calls" in message:
            changes["tool_calls"] = [
                changed_call(call, name=self._mark("call", function_of(call)["name"]))
                for call in message["tool_calls"]
            ]
        return message | changes

    def _mark(self, kind: Kind, text: str) -> str:
        tags = _LEADING_TAGS.match(text)
        at = tags.end() if tags else 0
        if at == len(text):
            return text
        self.parts.append(Part(kind, text, at))
        self.by_message[-1].append(self.parts[-1])
        return f"{text[:at]}{_MARK}{len(self.parts) - 1:08}{text[at:]}"
