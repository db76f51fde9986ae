"""Turns conversations into tokens, and marks those that the loss is taken on."""

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drawbar import alive
from drawbar.train.answers import Span
from drawbar.train.cautions import Losses
from drawbar.train.conversations import (
    TOO_DEEP,
    Conversation,
    Message,
    conversation_of,
    read_conversations,
)
from drawbar.train.renderer import Rendered, Renderer
from drawbar.train.rows import bad_data
from drawbar.train.spread import in_parallel
from drawbar.train.text import in_batches

Messages = list[Message]

_HUGE_BYTES = 1 << 20  # tokenizing takes a few hundred times as much


@dataclass(frozen=True)
class Encoded:
    where: str
    ids: list[int]
    learned: NDArray[np.bool_]
    omissions: set[str]


def write_conversations(
    folder: Path, source: Iterable[Conversation], tokenizer: Any, length: int
) -> Iterator[list[int]]:
    """Yields each conversation's tokens, cut to one sequence, and writes the rest of what is known of it."""
    losses = Losses()
    yield from write_some_conversations(folder, source, tokenizer, length, losses)
    losses.report(length)


def write_some_conversations(
    folder: Path, source: Iterable[Conversation], tokenizer: Any, length: int, losses: Losses
) -> Iterator[list[int]]:
    """For a part of the data, whose `losses` are reported with those of the others."""
    end = 0
    with (folder / "learned").open("wb") as learned_file, (folder / "starts").open("wb") as starts_file:
        starts_file.write(np.int64(0).tobytes())
        for row in encode_conversations(tokenizer, source):
            losses.last, ids, learned = row.where, row.ids[: length + 1], row.learned[: length + 1]
            losses.omissions.add(
                row.where, (f"the chat template leaves out {what}" for what in row.omissions)
            )
            if not learned[1:].any():
                if row.learned.any():
                    losses.dropped += 1
                else:
                    losses.switched_off += 1
                continue
            losses.cut += len(ids) < len(row.ids)
            end += len(ids)
            learned_file.write(learned.tobytes())
            starts_file.write(np.int64(end).tobytes())
            yield ids


def encode_conversations(tokenizer: Any, source: Iterable[Conversation]) -> Iterator[Encoded]:
    """The tokens as the model's chat template renders them, and which of them are learned."""
    renderer = Renderer(tokenizer)
    added = tokenizer.added_tokens_decoder
    space_eaters = {number for number, token in added.items() if token.rstrip}

    def encode(batch: list[bytes]) -> list[Encoded]:
        rows = [renderer.render(pickle.loads(each)) for each in batch]
        texts = ["" if row.tagged else row.text for row in rows]
        encodings = tokenizer.backend_tokenizer.encode_batch(texts, add_special_tokens=False)
        return [_encoded(*each, space_eaters) for each in zip(rows, encodings, strict=True)]

    # Packed here, since only that tells a conversation's size, with all its fields.
    batches = in_batches(map(_packed, source), len)
    for rows in in_parallel(encode, batches, is_huge=lambda batch: sum(map(len, batch)) > _HUGE_BYTES):
        alive()  # rows that are left out grow no file
        yield from rows


def conversations(path: Path) -> Iterator[tuple[str, Messages]]:
    """Where each row is, and its messages. `read_conversations` also gives its tools."""
    return ((each.where, each.messages) for each in read_conversations(path))


def encode_conversation(
    tokenizer: Any, messages: Messages, where: str
) -> tuple[list[int], NDArray[np.bool_]]:
    """For one conversation with no tools. `encode_conversations` is faster for many."""
    (encoded,) = encode_conversations(tokenizer, [conversation_of({"messages": messages}, where)])
    return encoded.ids, encoded.learned


def _packed(conversation: Conversation) -> bytes:
    try:
        return pickle.dumps(conversation)
    except RecursionError:
        raise bad_data(conversation.where, TOO_DEEP) from None


def _encoded(row: Rendered, encoding: Any, space_eaters: set[int]) -> Encoded:
    ids, learned = row.tagged or (encoding.ids, _within(row.answers, _ends(encoding, row.text, space_eaters)))
    return Encoded(row.where, ids, np.asarray(learned, dtype=bool), row.omissions)


def _ends(encoding: Any, text: str, space_eaters: set[int]) -> NDArray[np.int64]:
    """Where each token ends, without the space that some swallow behind them, as Phi-3's do."""
    ends = [
        start + len(text[start:end].rstrip()) if token in space_eaters else end
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
    ]
    return np.array(ends, np.int64)


def _within(spans: list[Span], ends: NDArray[np.int64]) -> NDArray[np.bool_]:
    """A token belongs where it ends, since one may begin with the space before an answer."""
    learned = np.zeros(len(ends), dtype=bool)
    for start, end in spans:
        learned |= (start < ends) & (ends <= end)
    return learned
