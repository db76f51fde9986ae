"""Writes a corpus's files: straight from the data, or by joining the parts that were made from it."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike, DTypeLike, NDArray

from drawbar import FatalError
from drawbar.signs import getting_on
from drawbar.train.cautions import Losses, Tally
from drawbar.train.chat import write_conversations, write_some_conversations
from drawbar.train.conversations import Conversation, read_conversations
from drawbar.train.text import Document, documents, encode_in_batches
from drawbar_api.train import Data

_BLOCK = 1 << 18  # numbers


class Tokenizing:
    def __init__(self, data: Data, sequence_length: int, tokenizer: Any) -> None:
        self._is_chat, self._field = data.format == "Chat", data.text_field
        self._length, self._tokenizer = sequence_length, tokenizer
        self._vocabulary = max(tokenizer.get_vocab().values()) + 1
        self._dtype = np.min_scalar_type(self._vocabulary - 1)

    def write_whole(self, files: Sequence[Path], folder: Path) -> None:
        """With no files, of the sample."""
        if self._is_chat:
            self._write(folder, write_conversations(folder, _rows(files), self._tokenizer, self._length))
        else:
            self._write(folder, self._text(files))

    def write_part(self, files: Sequence[Path], part: Path) -> None:
        losses = Losses()
        chunks: Iterable[ArrayLike]
        if self._is_chat:
            chunks = write_some_conversations(part, _rows(files), self._tokenizer, self._length, losses)
        else:
            chunks = self._text(files)
        with (part / "tokens").open("wb") as file:
            file.writelines(np.asarray(ids, self._dtype).tobytes() for ids in getting_on(chunks))
        (part / "losses.json").write_text(json.dumps(dataclasses.asdict(losses)))

    def join(self, parts: Sequence[Path], folder: Path) -> None:
        """Gives the same files as `write_whole`."""
        if self._is_chat:
            _join_conversations(parts, folder).report(self._length)
        self._write(folder, (ids for part in parts for ids in _blocks(part / "tokens", self._dtype)))

    def _text(self, files: Sequence[Path]) -> Iterator[ArrayLike]:
        source = (each for path in files for each in documents(path, self._field))
        return encode_in_batches(self._tokenizer, source if files else _sample())

    def _write(self, folder: Path, chunks: Iterable[ArrayLike]) -> None:
        digest, largest = xxhash.xxh32(), 0
        with (folder / "tokens").open("wb") as file:
            for ids in getting_on(chunks):
                array = np.asarray(ids, self._dtype)
                raw, largest = array.tobytes(), int(array.max(initial=largest))
                digest.update(raw)
                file.write(raw)
            if not file.tell():
                raise FatalError("TooLittleData", "train.data.files: the files hold no text")
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        facts = {
            "dtype": self._dtype.name,
            "digest": digest.intdigest(),
            "vocabulary": self._vocabulary,
            "largest_token": largest,
            "special_tokens": {name: getattr(self._tokenizer, name) for name in names},
        }
        if self._is_chat:
            facts["mask_digest"] = _digest_of(folder / "learned")
        (folder / "corpus.json").write_text(json.dumps(facts))


def _rows(files: Sequence[Path]) -> Iterator[Conversation]:
    return (row for path in files for row in read_conversations(path))


def _sample() -> Iterator[Document]:
    from pydoc_data.topics import topics

    # Some topics repeat others, and a repeat in the held-out part would flatter the validation loss.
    return ([text] for text in dict.fromkeys(topics.values()))


def _join_conversations(parts: Sequence[Path], folder: Path) -> Losses:
    """All but their tokens."""
    losses = Losses()
    with (folder / "learned").open("wb") as learned, (folder / "starts").open("wb") as starts:
        starts.write(np.int64(0).tobytes())
        for part in parts:
            before = learned.tell()
            starts.writelines(
                (ends + before).tobytes() for ends in _blocks(part / "starts", np.int64, skip=1)
            )
            learned.writelines(mask.tobytes() for mask in _blocks(part / "learned", np.bool_))
            stored = json.loads((part / "losses.json").read_text())
            losses.extend(Losses(**stored | {"omissions": Tally(**stored["omissions"])}))
    return losses


def _digest_of(path: Path) -> int:
    digest = xxhash.xxh32()
    for block in _blocks(path, np.uint8):
        digest.update(block.data)
    return digest.intdigest()


def _blocks(path: Path, dtype: DTypeLike, skip: int = 0) -> Iterator[NDArray[Any]]:
    # Not np.fromfile, which takes a failed read for the end of the file.
    size = np.dtype(dtype).itemsize
    with path.open("rb") as file:
        file.seek(skip * size)
        for raw in getting_on(iter(lambda: file.read(_BLOCK * size), b"")):
            yield np.frombuffer(raw, dtype)
