"""Which stretches of a rendered conversation the model must learn to say, and what the template left out."""

from collections.abc import Iterator

import numpy as np

from drawbar.train.chat_template import Template
from drawbar.train.conversations import Conversation, Message, function_of, is_learned
from drawbar.train.rows import bad_data, checked_text
from drawbar.train.tracing import Kind, Part, trace

Span = tuple[int, int]

_STAND_IN = "\U0010fffd"
_STAND_IN_WORDS = "drawbar_stand_in"
_ADVICE = "change the row, or set train.data.tokenizer to one whose template shows it"


class Rendering:
    def __init__(self, template: Template, conversation: Conversation) -> None:
        self._template, self._conversation = template, conversation
        self._messages, self._where = conversation.messages, conversation.where
        self._has_tools = bool(conversation.tools) or any("tool_calls" in each for each in self._messages)
        self._check_arguments()
        self.text = checked_text(template.render(self._messages, conversation.tools), self._where, "the row")
        self._parts = trace(template, conversation, self.text)

    def answers(self) -> list[Span]:
        """Each from where the model starts to write, through the token at which it stops."""
        learned = (index for index, message in enumerate(self._messages) if is_learned(message))
        return [span for index in learned for span in self._traced(index) or [self._by_difference(index)]]

    def omissions(self) -> set[str]:
        """What the template left out that training can do without. Anything else is bad data."""
        hides_tools = self._conversation.tools and not self._template.shows_tools
        found = {"the tools"} if hides_tools or self._conversation.lost_tools else set()
        last_answer = max(i for i, message in enumerate(self._messages) if message["role"] == "assistant")
        for index, message in enumerate(self._messages):
            for number, call in enumerate(self._of(index, "call")):
                # Some data spells its calls out in the content too, for templates that know none.
                if not call.shown and f'"{call.text}"' not in message["content"]:
                    raise self._left_out(f"messages[{index}].tool_calls[{number}]")
            # Templates drop the reasoning of earlier turns by design.
            if index == last_answer and self._lacks(index, "reasoning"):
                found.add("the last answer's reasoning")
            omission = _dispensable_words(message)
            # The last check renders the whole conversation, so it is not repeated for what is known.
            if omission in found or not self._lacks(index, "words") or self._shows_other_words(index):
                continue
            if omission is None:
                raise self._left_out(f"messages[{index}], whose role is {message['role'][:40]!r}")
            found.add(omission)
        return found

    def _check_arguments(self) -> None:
        for index, message in enumerate(self._messages):
            for number, call in enumerate(message.get("tool_calls", ())):
                if (
                    isinstance(function_of(call)["arguments"], str)
                    and not self._template.takes_text_arguments
                ):
                    name = f"messages[{index}].tool_calls[{number}]"
                    raise bad_data(self._where, f"the arguments in {name} must be a JSON object")

    def _left_out(self, what: str) -> Exception:
        return bad_data(self._where, f"the chat template leaves out {what}; {_ADVICE}")

    def _of(self, index: int, kind: Kind) -> list[Part]:
        return [part for part in self._parts[index] if part.kind == kind]

    def _lacks(self, index: int, kind: Kind) -> bool:
        parts = self._of(index, kind)
        return bool(parts) and not any(part.shown for part in parts)

    def _shows_other_words(self, index: int) -> bool:
        """A mark is also lost where a template cuts off only the start, such as thoughts in its own tags."""
        return _STAND_IN_WORDS in self._with(index, self._messages[index] | {"content": _STAND_IN_WORDS})

    def _with(self, index: int, message: dict[str, str]) -> str:
        messages = [*self._messages[:index], message, *self._messages[index + 1 :]]
        return self._template.render(messages, self._conversation.tools)

    def _traced(self, index: int) -> list[Span]:
        """Empty where the marks do not tell."""
        words = next(((start, self._through_ending(end)) for start, end in self._words(index)), None)
        calls = [part.position for part in self._of(index, "call") if part.position is not None]
        if "tool_calls" in self._messages[index]:
            end = self._end_of_calls(max(calls)) if calls else None
            if end is None:
                return []
            # Gemma 4 puts the results within the turn, ahead of its words.
            return [(self._start(index), end), *([words] if words and words[0] >= end else [])]
        if words is None:
            return []
        # Where there are tools, the first token after the prompt chooses between a call and an answer.
        if self._has_tools or any(part.shown for part in self._of(index, "reasoning")):
            return [(self._start(index), words[1])]
        return [(self._with_lead_in(index, words[0]), words[1])]

    def _end_of_calls(self, last_call: int) -> int | None:
        tokens = self._template.special_token.finditer(self.text, last_call)
        return next((token.end() for token in tokens if token[0] in self._template.call_endings), None)

    def _with_lead_in(self, index: int, start: int) -> int:
        """Space or empty thoughts ahead of the words are learned as far as the template kept them."""
        content, (part,) = self._messages[index]["content"], self._of(index, "words")
        lead_in = (part.text if self._of(index, "reasoning") else content).removesuffix(part.text.lstrip())
        kept = _shared_length(lead_in[::-1], self.text[max(0, start - len(lead_in)) : start][::-1])
        return min(start, max(start - kept, self._start(index))) if kept else start

    def _words(self, index: int) -> Iterator[Span]:
        """Where they stand, if the template wrote them unchanged."""
        for part in self._of(index, "words"):
            if part.position is not None:
                start = part.position - len(part.text[: part.marked_at].lstrip())
                if self.text.startswith(words := part.text.strip(), start):
                    yield start, start + len(words)

    def _start(self, index: int) -> int:
        """The end of the last header between the earlier messages and this one's first part."""
        first = min(self._positions(index))
        header = self._template.header_after(self._messages[index - 1]["role"] if index else "")
        start = self.text.rfind(header.stem, self._said_before(index, first), first)
        if start < 0 or not header.stem.strip():
            return self._by_difference(index)[0]
        start += len(header.prompt if self.text.startswith(header.prompt, start, first) else header.stem)
        return self._past_unlearned_words(index, start, first)

    def _past_unlearned_words(self, index: int, start: int, limit: int) -> int:
        """The words beside a call may stand behind its results, and so behind this answer's header."""
        caller = next((i for i in reversed(range(index)) if self._messages[i]["role"] != "tool"), None)
        if caller is not None and not is_learned(self._messages[caller]):
            for _, end in self._words(caller):
                if start < end <= limit:
                    closed = self.text.startswith(ending := self._template.answer_ending, end)
                    return end + len(ending) if closed else end
        return start

    def _said_before(self, index: int, limit: int) -> int:
        """How far the earlier messages are known to reach."""
        for earlier in reversed(range(index)):
            places = [*self._positions(earlier), *(end for _, end in self._words(earlier))]
            if known := [at for at in places if at <= limit]:
                return max(known)
        return 0

    def _positions(self, index: int) -> list[int]:
        return [part.position for part in self._parts[index] if part.position is not None]

    def _by_difference(self, index: int) -> Span:
        """Renders the whole conversation with a stand-in for this answer: the difference is the answer.

        Rendering ever longer prefixes would not do, since many templates treat the last turn specially.
        """
        text, other = self.text, self._with(index, {"role": "assistant", "content": _STAND_IN})
        if _STAND_IN not in other:
            raise self._left_out(f"messages[{index}]")
        start = _shared_length(text, other)
        end = len(text) - _shared_length(text[start:][::-1], other[start:][::-1])
        return start, self._through_ending(end)

    def _through_ending(self, end: int) -> int:
        after = end
        while self.text[after : after + 1].isspace():
            after += 1
        token, ending = self._template.special_token.match(self.text, after), self._template.answer_ending
        length = max(len(token[0]) if token else 0, len(ending) if self.text.startswith(ending, after) else 0)
        return after + length if length else end


def _dispensable_words(message: Message) -> str | None:
    """What the log calls this message's text, if training can do without it."""
    if "tool_calls" in message:
        return "the text beside a tool call"
    return "a system message" if message["role"] in ("system", "developer") else None


def _shared_length(first: str, second: str) -> int:
    length = min(len(first), len(second))
    left, right = (np.frombuffer(text[:length].encode("utf-32-le"), np.uint32) for text in (first, second))
    differences = np.flatnonzero(left != right)
    return int(differences[0]) if len(differences) else length
