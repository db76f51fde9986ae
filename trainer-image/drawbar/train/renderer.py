"""Renders a conversation with the template that suits it, or says why none does."""

import contextlib
from dataclasses import dataclass, field, replace
from typing import Any

from drawbar import FatalError
from drawbar.train.answers import Rendering, Span
from drawbar.train.chat_template import Refused, Template
from drawbar.train.conversations import Conversation, is_learned
from drawbar.train.rows import bad_data


@dataclass(frozen=True)
class Rendered:
    where: str
    text: str
    omissions: set[str]
    answers: list[Span] = field(default_factory=list)
    tagged: tuple[list[int], list[int]] | None = None


class Renderer:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            advice = "set train.data.tokenizer to one that has it"
            raise FatalError(
                "NoChatTemplate", f"format Chat needs a tokenizer with a chat template: {advice}"
            )
        self._plain = Template(tokenizer, with_tools=False)
        self._with_tools = Template(tokenizer, with_tools=True)

    @property
    def answer_header(self) -> str:
        return self._plain.header_after("user").stem.strip()

    def render(self, conversation: Conversation) -> Rendered:
        if conversation.tools:
            # Many templates fail on a schema that lacks a description, say.
            with contextlib.suppress(Refused):
                return _render_with(self._with_tools, conversation)
            conversation = replace(conversation, tools=None, lost_tools=True)
        try:
            return _render_with(self._plain, conversation)
        except Refused as error:
            raise bad_data(conversation.where, f"the chat template refuses it: {error}") from None


def _render_with(template: Template, conversation: Conversation) -> Rendered:
    where, messages = conversation.where, conversation.messages
    rendering = Rendering(template, conversation)
    omissions = rendering.omissions()
    # A template's own tags know nothing of weights.
    learns_all = all(is_learned(each) for each in messages if each["role"] == "assistant")
    if learns_all and (tagged := template.tagged_tokens(messages, conversation.tools)):
        return Rendered(where, rendering.text, omissions, tagged=tagged)
    return Rendered(where, rendering.text, omissions, rendering.answers())
