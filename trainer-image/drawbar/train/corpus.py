"""The corpus as tokens on disk: written once, then mapped into memory by every rank."""

import hashlib
import json
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from drawbar import FatalError
from drawbar.signs import getting_on
from drawbar.train import pieces
from drawbar.train.cache import made_once, stamps
from drawbar.train.chat import write_conversations
from drawbar.train.conversations import read_conversations
from drawbar.train.hub import MORE_TEMPLATES
from drawbar.train.renderer import Renderer
from drawbar.train.rows import find_files
from drawbar.train.screening import Screen
from drawbar.train.text import Document, documents, encode_in_batches
from drawbar.train.tokenizer import load_tokenizer
from drawbar_api.train import Data

log = logging.getLogger(__name__)

_VERSIONS = {"Text": 1, "Chat": 3}  # raise one when the same input would give other files


@dataclass(frozen=True)
class Corpus:
    folder: Path
    tokens: NDArray[np.unsignedinteger]
    digest: int
    vocabulary: int
    largest_token: int
    special_tokens: dict[str, int | None]  # by their names in a transformers config
    # Chat only: which tokens the loss is taken on, and where each conversation starts and the last ends.
    learned: NDArray[np.bool_] | None
    starts: NDArray[np.int64] | None
    mask_digest: int = 0  # of `learned`


def load_corpus(data: Data, sequence_length: int, tokenizer_folder: Path | None, cache: Path) -> Corpus:
    files = find_files(data.files or [])
    chat = data.format == "Chat"
    key = {
        "version": _VERSIONS[data.format],
        "files": stamps(files) if files else sys.version,
        "tokenizer": tokenizer_folder and stamps(_tokenizer_files(tokenizer_folder)),
        "reading": [data.format, sequence_length if chat else data.text_field],
    }
    if tokenizer_folder and pieces.needs_converting(tokenizer_folder):
        key["conversion"] = pieces.VERSION

    def write(folder: Path) -> None:
        tokenizer = load_tokenizer(tokenizer_folder)
        _check(files, data, tokenizer)
        chunks: Iterator[ArrayLike]
        if chat:
            rows = (row for path in files for row in read_conversations(path))
            chunks = write_conversations(folder, rows, tokenizer, sequence_length)
        else:
            source = (each for path in files for each in documents(path, data.text_field))
            chunks = encode_in_batches(tokenizer, source if files else _sample())
        _write_tokens(folder, chunks, tokenizer)

    folder = made_once(cache, "tokens", key, "tokenizing the data", write)
    facts = json.loads((folder / "corpus.json").read_text())
    return Corpus(
        folder=folder,
        tokens=np.memmap(folder / "tokens", facts.pop("dtype"), "r"),
        learned=np.memmap(folder / "learned", np.bool_, "r") if chat else None,
        starts=np.memmap(folder / "starts", np.int64, "r") if chat else None,
        **facts,
    )


def _tokenizer_files(folder: Path) -> list[Path]:
    return [*sorted(folder.glob("*.*")), *sorted(folder.glob(f"{MORE_TEMPLATES}/*.jinja"))]


def _sample() -> Iterator[Document]:
    from pydoc_data.topics import topics

    # Some topics repeat others, and a repeat in the held-out part would flatter the validation loss.
    return ([text] for text in dict.fromkeys(topics.values()))


def _check(files: list[Path], data: Data, tokenizer: Any) -> None:
    """Reading is far quicker than tokenizing, so a fault at the very end is found by reading first."""
    screen = Screen(Renderer(tokenizer)) if data.format == "Chat" else None
    for path in files:
        if screen:
            rows: Iterator[object] = screen.checked(read_conversations(path))
        else:
            rows = (block for document in documents(path, data.text_field) for block in document)
        empty = True
        for row in getting_on(rows):
            empty = empty and not row
        if empty:
            log.warning("%s holds no text", path)
    if screen:
        screen.cautions.warn()


def _write_tokens(folder: Path, chunks: Iterator[ArrayLike], tokenizer: Any) -> None:
    vocabulary = max(tokenizer.get_vocab().values()) + 1
    dtype = np.min_scalar_type(vocabulary - 1)
    digest, largest = xxhash.xxh32(), 0
    with (folder / "tokens").open("wb") as file:
        for ids in getting_on(chunks):
            array = np.array(ids, dtype)
            raw, largest = array.tobytes(), int(array.max(initial=largest))
            digest.update(raw)
            file.write(raw)
        if not file.tell():
            raise FatalError("TooLittleData", "train.data.files: the files hold no text")
    special = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    facts = {
        "dtype": dtype.name,
        "digest": digest.intdigest(),
        "vocabulary": vocabulary,
        "largest_token": largest,
        "special_tokens": special,
    }
    if (folder / "learned").exists():
        with (folder / "learned").open("rb") as mask:
            facts["mask_digest"] = int(hashlib.file_digest(mask, xxhash.xxh32).hexdigest(), 16)
    (folder / "corpus.json").write_text(json.dumps(facts))
