"""A tokenizer's chat template, and its habits, which are found by rendering small samples."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from drawbar.train.conversations import REASONING_FIELDS, Message, Tools, changed_call, function_of, wrapped
from drawbar.train.faults import is_the_machines

_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")

_QUESTION = {"role": "user", "content": "sample_question"}
_ANSWER = {"role": "assistant", "content": "sample_answer"}
_NEXT_QUESTION = {"role": "user", "content": "sample_sequel"}
_ARGUMENTS = {"sample_key": "sample_value"}
_FUNCTION = {"name": "sample_tool", "arguments": _ARGUMENTS}
_ID = "a1b2c3d4e"  # Mistral's templates demand nine characters
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _ID, "type": "function", "function": _FUNCTION, **_FUNCTION}],
}
_RESULT = {"role": "tool", "name": "sample_tool", "tool_call_id": _ID, "content": "sample_result"}
_SCHEMA = {
    "name": "sample_tool",
    "description": "sample_purpose",
    "parameters": {
        "type": "object",
        "properties": {"sample_key": {"type": "string", "description": "any"}},
        "required": ["sample_key"],
    },
}
_TOOL = {"type": "function", "function": _SCHEMA}


class Refused(Exception):
    """The template raised an error for these messages."""


@dataclass(frozen=True)
class Header:
    """What a template writes ahead of the model's own words."""

    stem: str  # every answer's header starts with it
    prompt: str  # the whole of it when a model is served, which may also open a block of thoughts


class Template:
    """`with_tools` is for rows that have tools: some tokenizers have another template for those."""

    def __init__(self, tokenizer: Any, with_tools: bool) -> None:
        self._tokenizer = tokenizer
        self._sample_tools = [_TOOL] if with_tools else None
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.special_token = re.compile("|".join(map(re.escape, sorted(special, key=len)[::-1])) or "(?!)")

    def render(self, messages: list[Message], tools: Tools) -> str:
        text: str = self._apply(self._in_its_form(messages), tools, tokenize=False)
        last = messages[-1]
        if last["role"] == "assistant" and self._leaves_answers_open and not self._tagged:
            ending = "".join(self.call_endings[:1]) if "tool_calls" in last else self.answer_ending
            text += "" if text.rstrip().endswith(ending) else ending
        return text

    def tagged_tokens(self, messages: list[Message], tools: Tools) -> tuple[list[int], list[int]] | None:
        """The tokens and which of them are learned, if the template says so itself."""
        if not self._tagged:
            return None
        messages = self._in_its_form(messages)
        encoded = self._apply(messages, tools, return_dict=True, return_assistant_tokens_mask=True)
        return encoded["input_ids"], encoded["assistant_masks"]

    def header_after(self, role: str) -> Header:
        return self._header_after_result if role == "tool" else self._header_after_question

    @cached_property
    def shows_tools(self) -> bool:
        return "sample_tool" in self._sample([_QUESTION, _ANSWER])

    @cached_property
    def takes_text_arguments(self) -> bool:
        """Other templates fail on a call whose arguments are text, or put them in quotes."""
        return json.dumps(_ARGUMENTS) in self._sample([_QUESTION, _with_text_arguments(_CALL)])

    @cached_property
    def answer_ending(self) -> str:
        """What follows an answer's text, up to where the model stops."""
        return self._ending(self._answer_tails)

    @cached_property
    def answer_stops(self) -> list[str]:
        """The tokens at which a served model must stop after an answer."""
        if self.answer_ending in self._tokenizer.get_added_vocab():
            return [self.answer_ending]
        stops = self._stops(self._answer_tails)
        # The token that ends gpt-oss's earlier answers also ends its reasoning, where it must go on.
        thoughtful = self._sample([_QUESTION, _ANSWER | dict.fromkeys(REASONING_FIELDS, "sample_thought")])
        within_turn = _after("sample_thought", thoughtful).partition("sample_answer")[0]
        return stops[:1] + [token for token in stops[1:] if token not in within_turn]

    @cached_property
    def call_endings(self) -> list[str]:
        """The tokens at which the model stops after its calls."""
        return self._stops(self._tails(self._in_its_form([_QUESTION, _CALL]), _RESULT, "sample_value"))

    @cached_property
    def _answer_tails(self) -> list[str]:
        return self._tails([_QUESTION, _ANSWER], _NEXT_QUESTION, "sample_answer")

    @cached_property
    def _tagged(self) -> bool:
        return bool(_GENERATION_TAG.search(self._tokenizer.get_chat_template(tools=self._sample_tools)))

    @cached_property
    def _leaves_answers_open(self) -> bool:
        """As GLM's do: its model stops by starting the next turn, and the last answer has none."""
        return self._sample([_QUESTION, _ANSWER]).rstrip().endswith("sample_answer")

    @cached_property
    def _takes_bare_calls(self) -> bool:
        text = self._sample([_QUESTION, _CALL | {"tool_calls": [{"id": _ID, **_FUNCTION}]}])
        return "sample_value" in text and repr(_ARGUMENTS) not in text

    @cached_property
    def _needs_text_arguments(self) -> bool:
        as_object = self._sample([_QUESTION, _CALL])
        return self.takes_text_arguments and (
            "sample_value" not in as_object or repr(_ARGUMENTS) in as_object
        )

    @cached_property
    def _header_after_question(self) -> Header:
        return self._header([_QUESTION])

    @cached_property
    def _header_after_result(self) -> Header:
        return self._header(self._in_its_form([_QUESTION, _CALL, _RESULT]))

    def _header(self, before: list[Message]) -> Header:
        words, prompt = before[-1]["content"], self._sample(before, add_generation_prompt=True)
        # Some templates ignore the request for a prompt.
        prompts = [_after(words, prompt)] if prompt != self._sample(before) else []
        answered = (self._sample([*before, _ANSWER, *more]) for more in ([], [_NEXT_QUESTION]))
        forms = prompts + [_after(words, each).partition("sample_answer")[0] for each in answered if each]
        stem = self._common_start(forms)
        # What comes before the last special token belongs to the previous message, and varies with it.
        start = max((token.start() for token in self.special_token.finditer(stem)), default=0)
        return Header(stem[start:], (prompts[0] if prompts else stem)[start:])

    def _ending(self, tails: list[str]) -> str:
        ending, eos = self._common_start(tails).strip(), self._tokenizer.eos_token or ""
        if self._leaves_answers_open:
            _, followed = tails
            return ending + (self._token_behind(ending, followed) or eos)
        return "".join(ending.partition(eos)[:2]) if eos else ending

    def _stops(self, tails: list[str]) -> list[str]:
        """The token that ends the last turn, then that of earlier turns if it differs, as in OLMo 3."""
        ending = self._ending(tails)
        if shared := self.special_token.findall(ending):
            return shared[-1:]
        return list(takewhile(bool, (self._token_behind(ending, tail) for tail in tails)))

    def _tails(self, messages: list[Message], following: Message, last_words: str) -> list[str]:
        """What comes after `last_words` where the conversation ends, and where it goes on."""
        return [_after(last_words, self._sample(each)) for each in (messages, [*messages, following])]

    def _token_behind(self, ending: str, tail: str) -> str:
        token = self.special_token.match(tail.lstrip().removeprefix(ending).lstrip())
        return token[0] if token else ""

    def _common_start(self, texts: list[str]) -> str:
        """It never ends within a special token, though those of one model all start alike."""
        units = [re.findall(f"{self.special_token.pattern}|.", text, re.DOTALL) for text in texts]
        return "".join(
            same[0] for same in takewhile(lambda each: len(set(each)) == 1, zip(*units, strict=False))
        )

    def _in_its_form(self, messages: list[Message]) -> list[Message]:
        return [self._with_its_calls(each) if "tool_calls" in each else each for each in messages]

    def _with_its_calls(self, message: Message) -> Message:
        if not self._takes_bare_calls:
            message = message | {"tool_calls": [wrapped(call) for call in message["tool_calls"]]}
        return _with_text_arguments(message) if self._needs_text_arguments else message

    def _sample(self, messages: list[Message], **options: Any) -> str:
        try:
            return str(self._apply(messages, self._sample_tools, tokenize=False, **options))
        except Refused:
            return ""

    def _apply(self, messages: list[Message], tools: Tools, **options: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(messages, tools=tools, **options)
        except Exception as error:  # a template is a program, and may raise anything
            if is_the_machines(error):
                raise
            raise Refused(error) from None


def _after(words: str, text: str) -> str:
    return text.partition(words)[2]


def _with_text_arguments(message: Message) -> Message:
    calls = []
    for call in message["tool_calls"]:
        arguments = function_of(call)["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append(changed_call(call, arguments=text))
    return message | {"tool_calls": calls}
