"""Tries the chat template on the few rows whose order or kinds of messages are new.

What a template refuses is nearly always that, and not the words: two questions in a row, say, or
several calls at once. Rendering every row would take as long as tokenizing.
"""

import itertools
from collections.abc import Hashable, Iterable, Iterator

from drawbar.train.cautions import Tally, cautions
from drawbar.train.conversations import Conversation, Message, function_of
from drawbar.train.renderer import Renderer

_MOST_TRAITS = 2000  # data that names its speakers in `role` has no end of them


class Screen:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._seen: set[Hashable] = set()
        self.cautions = Tally()

    def checked(self, conversations: Iterable[Conversation]) -> Iterator[Conversation]:
        for conversation in conversations:
            if len(self._seen) < _MOST_TRAITS and not (traits := _traits(conversation)) <= self._seen:
                self._renderer.render(conversation)
                self._seen |= traits
            self.cautions.add(conversation.where, cautions(conversation, self._renderer.answer_header))
            yield conversation


def _traits(conversation: Conversation) -> set[Hashable]:
    """Each two neighbouring kinds of message. None stands before the first and behind the last."""
    kinds = [None, *map(_kind, conversation.messages), None]
    return {(bool(conversation.tools), *pair) for pair in itertools.pairwise(kinds)}


def _kind(message: Message) -> Hashable:
    calls = message.get("tool_calls", ())
    forms = [(*call, isinstance(function_of(call)["arguments"], str)) for call in calls]
    return message["role"], bool(message["content"]), frozenset(message), len(calls) > 1, frozenset(forms)
