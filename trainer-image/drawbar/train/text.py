"""Turns documents of any size into tokens, a bounded piece at a time."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from drawbar.train.rows import bad_data, checked_text, field_values, kind_of, text_blocks
from drawbar.train.spread import in_parallel

_PIECE = 1 << 14  # characters
_BATCH = 1 << 18
# The last place to cut, best first: between words, between lines, ahead of what may be a special token.
_CUTS = [re.compile(each, re.DOTALL) for each in (r".*\S(?= \S)", r".*\S\n(?=\S)", r".+(?=<)")]
# Tokenized ahead of a piece from the middle of a document, since some tokenizers add a space at the start.
_LEAD_IN = "\n"

Document = Iterable[str]
T = TypeVar("T")


@dataclass(frozen=True)
class _Piece:
    text: str
    first: bool
    last: bool


def documents(path: Path, field: str) -> Iterator[Document]:
    """A text file is one document, and so is each row of the other kinds."""
    if kind_of(path) == "text":
        yield text_blocks(path)
    else:
        for where, value in field_values(path, field):
            if isinstance(value, dict) and "0" in value:
                raise bad_data(where, f'{field!r} is a whole column: give pandas\' to_json orient="records"')
            yield [checked_text(value, where, repr(field))]


def encode_documents(tokenizer: Any, source: Iterable[Document]) -> Iterator[list[int]]:
    """The tokens of each piece, made in this process."""
    return itertools.chain.from_iterable(map(_encoder(tokenizer), _batches(source)))


def encode_in_batches(tokenizer: Any, source: Iterable[Document]) -> Iterator[NDArray[np.uint32]]:
    tokens_of = _encoder(tokenizer)
    return in_parallel(
        lambda batch: np.fromiter(itertools.chain.from_iterable(tokens_of(batch)), np.uint32),
        _batches(source),
    )


def _encoder(tokenizer: Any) -> Callable[[list[_Piece]], Iterator[list[int]]]:
    """Each document starts as the tokenizer starts a text, and ends with its end-of-text token."""
    backend = tokenizer.backend_tokenizer
    lead_in = backend.encode(_LEAD_IN, add_special_tokens=False).ids
    opening = _opening(backend.encode("a"), tokenizer.bos_token_id)
    closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def tokens_of(batch: list[_Piece]) -> Iterator[list[int]]:
        texts = [piece.text if piece.first else _LEAD_IN + piece.text for piece in batch]
        for piece, encoding in zip(
            batch, backend.encode_batch_fast(texts, add_special_tokens=False), strict=True
        ):
            ids = encoding.ids
            if piece.first:
                ids = opening + ids
            elif ids[: len(lead_in)] == lead_in:
                ids = ids[len(lead_in) :]
            else:
                ids = backend.encode(piece.text, add_special_tokens=False).ids
            yield ids + closing if piece.last else ids

    return tokens_of


def _opening(encoding: Any, bos: int | None) -> list[int]:
    """What the tokenizer puts before a text. GLM's has two such tokens, and calls neither `bos_token`."""
    added = itertools.takewhile(bool, encoding.special_tokens_mask[:-1])
    return encoding.ids[: len(list(added))] or [token for token in encoding.ids[:1] if token == bos]


def _batches(source: Iterable[Document]) -> Iterator[list[_Piece]]:
    pieces = (piece for document in source for piece in _pieces(document))
    return in_batches(pieces, lambda piece: len(piece.text))


def _pieces(document: Document) -> Iterator[_Piece]:
    """Cuts between words where there are any, so that the tokens are those of the uncut text."""
    text, first = "", True
    for block in document:
        text, start = text + block, 0
        while len(text) - start > _PIECE:
            boundary = next(filter(None, (cut.match(text, start, start + _PIECE) for cut in _CUTS)), None)
            end = boundary.end() if boundary else start + _PIECE
            yield _Piece(text[start:end], first, last=False)
            start, first = end, False
        text = text[start:]
    if text:
        yield _Piece(text, first, last=True)


def in_batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Each is large enough to repay its trip to another process, and small enough to take little memory."""
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= _BATCH or len(batch) >= 4096:
            yield batch
            batch, size = [], 0
    yield batch
