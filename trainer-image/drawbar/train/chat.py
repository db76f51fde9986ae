"""Turns a conversation into tokens, and marks those that the assistant says."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from drawbar.train.rows import bad_data, checked_text, field_values, kind_of

Messages = list[dict[str, Any]]

_USUAL_ROLES = ("system", "user", "assistant", "tool")
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")


def conversations(path: Path) -> Iterator[tuple[str, Messages]]:
    if kind_of(path) == "text":
        raise bad_data(path, "format Chat needs rows, in a .jsonl or .parquet file")
    for where, messages in field_values(path, "messages"):
        if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
            raise bad_data(where, "messages must be a list of objects, each with a role and content")
        # Parquet gives every message all the fields that any has, as nulls.
        messages = [{key: value for key, value in each.items() if value is not None} for each in messages]
        for index, message in enumerate(messages):
            if "tool_calls" in message:
                message.setdefault("content", "")
            for field in ("role", "content"):
                if field not in message:
                    raise bad_data(where, f"messages[{index}] has no {field}")
                checked_text(message[field], where, f"messages[{index}].{field}")
            _check_role(message["role"], where, index)
        if not any(message["role"] == "assistant" for message in messages):
            raise bad_data(where, "no message has the role 'assistant', so there is nothing to learn")
        yield where, messages


def _check_role(role: str, where: str, index: int) -> None:
    """Templates may have roles of their own. But most would render `Assistant`, and it would go unlearned."""
    if role not in _USUAL_ROLES:
        meant = re.sub(r"\W", "", unicodedata.normalize("NFKC", role)).lower()
        if meant in _USUAL_ROLES:
            raise bad_data(where, f"messages[{index}].role is {role[:40]!r}: write {meant!r}")


def encode_conversation(
    tokenizer: Any, messages: Messages, where: str
) -> tuple[list[int], NDArray[np.bool_]]:
    """The tokens as the model's chat template renders them, and which of them the loss is taken on."""
    try:
        if _GENERATION_TAG.search(tokenizer.get_chat_template()):
            marked = tokenizer.apply_chat_template(
                messages, return_dict=True, return_assistant_tokens_mask=True
            )
            return marked["input_ids"], np.array(marked["assistant_masks"], dtype=bool)
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        spans = list(_assistant_spans(tokenizer, messages, text, where))
    except (jinja2.TemplateError, TypeError) as error:
        raise bad_data(where, f"the chat template refuses it: {error}") from None
    encoding = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
    ends = np.array([end for _, end in encoding.offsets])
    learned = np.zeros(len(ends), dtype=bool)
    for start, end in spans:
        learned |= (start < ends) & (ends <= end)
    return encoding.ids, learned


def _assistant_spans(tokenizer: Any, messages: Messages, text: str, where: str) -> Iterator[tuple[int, int]]:
    """For templates with no generation tags: where in `text` each answer is, with the token that ends it.

    Rendering ever longer prefixes would not do, since many templates treat the last turn specially. So the
    whole conversation is rendered with one answer swapped for a mark, and the difference is that answer.
    """
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        mark = "\U0010fffd"
        swapped = [*messages[:index], {"role": "assistant", "content": mark}, *messages[index + 1 :]]
        other = tokenizer.apply_chat_template(swapped, tokenize=False)
        start = _shared_length(text, other)
        end = len(text) - _shared_length(text[start:][::-1], other[start:][::-1])
        if mark not in other:
            raise bad_data(where, f"the chat template leaves out messages[{index}]")
        rest = text[end:].lstrip()
        closer = max((token for token in special if rest.startswith(token)), key=len, default="")
        yield start, (len(text) - len(rest) + len(closer) if closer else end)


def _shared_length(first: str, second: str) -> int:
    length = min(len(first), len(second))
    left, right = (np.frombuffer(text[:length].encode("utf-32-le"), np.uint32) for text in (first, second))
    differences = np.flatnonzero(left != right)
    return int(differences[0]) if len(differences) else length
