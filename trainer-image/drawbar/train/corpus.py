"""The corpus as tokens on disk: written once, then mapped into memory by every rank."""

import json
import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import transformers
from numpy.typing import NDArray

from drawbar.signs import getting_on
from drawbar.train import parts, pieces
from drawbar.train.cache import discard, kept_beside, made_once, stamps
from drawbar.train.conversations import read_conversations
from drawbar.train.corpus_notes import (
    has_its_sizes,
    keep_warnings,
    kept_warnings,
    record_sizes,
    warnings_kept_in,
)
from drawbar.train.finding import find_files
from drawbar.train.misnamed import check_names
from drawbar.train.renderer import Renderer
from drawbar.train.screening import Screen
from drawbar.train.text import documents
from drawbar.train.tokenizer import MORE_TEMPLATES, behaviour, load_tokenizer
from drawbar.train.tokenizing import Tokenizing
from drawbar_api.train import Data

log = logging.getLogger(__name__)

# Raise one when the files of earlier releases must not be used. Every job then tokenizes again.
_VERSIONS = {"Text": 1, "Chat": 3}
_DOING = "tokenizing the data"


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
    files: Sequence[Path] = ()
    earlier_warnings: Sequence[str] = ()  # that another process gave as it tokenized

    @property
    def summary(self) -> str:
        count = len(self.files)
        source = "the sample" if not count else self.files[0] if count == 1 else f"{count:,} files"
        ends = f" ({self.files[0]} to {self.files[-1]})" if count > 1 else ""
        return f"{len(self.tokens):,} tokens from {source}{ends}"


def load_corpus(data: Data, sequence_length: int, tokenizer_folder: Path | None, cache: Path) -> Corpus:
    files = find_files(data.files or [])
    chat, stamped = data.format == "Chat", stamps(files)
    tokenizer_stamps = _tokenizer_stamps(tokenizer_folder)
    key = {
        "version": _VERSIONS[data.format],
        "files": stamped or sys.version,
        "tokenizer": tokenizer_stamps,
        "reading": [data.format, sequence_length if chat else data.text_field],
    }
    if tokenizer_folder and pieces.needs_converting(tokenizer_folder):
        key["conversion"] = pieces.VERSION

    made_here = False

    def write(folder: Path) -> None:
        nonlocal made_here
        tokenizer = load_tokenizer(tokenizer_folder)
        with warnings_kept_in(folder) as warnings:
            groups = parts.in_groups(files, [size for _, size, _ in stamped])
            _check_once(files, data, tokenizer, parts.finished(folder, groups, _libraries()))
            tokenizing = Tokenizing(data, sequence_length, tokenizer)
            if not (groups and _made_in_parts(folder, groups, tokenizing, warnings)):
                tokenizing.write_whole(files, folder)
        _require_unchanged(stamped, files, folder)
        # The result gets the tokenizer as it is now. Other files of its folder, such as a log, may change.
        is_touched = _tokenizer_stamps(tokenizer_folder) != tokenizer_stamps
        if is_touched and behaviour(load_tokenizer(tokenizer_folder)) != behaviour(tokenizer):
            raise _changed(f"the tokenizer in {tokenizer_folder} changed while it was in use", folder)
        record_sizes(folder)
        made_here = True

    folder = made_once(cache, "tokens", key, _DOING, write, has_its_sizes)
    discard([kept_beside(folder)])
    facts = json.loads((folder / "corpus.json").read_text())
    return Corpus(
        folder=folder,
        tokens=np.memmap(folder / "tokens", facts.pop("dtype"), "r"),
        learned=np.memmap(folder / "learned", np.bool_, "r") if chat else None,
        starts=np.memmap(folder / "starts", np.int64, "r") if chat else None,
        files=files,
        earlier_warnings=[] if made_here else kept_warnings(folder),
        **facts,
    )


def _made_in_parts(
    draft: Path, groups: list[parts.Group], tokenizing: Tokenizing, warnings: list[str]
) -> bool:
    def make(files: Sequence[Path], part: Path) -> None:
        tokenizing.write_part(files, part)
        keep_warnings(part, warnings)
        record_sizes(part)

    return parts.made_in_parts(
        draft, groups, _DOING, make, tokenizing.join, made_with=_libraries(), is_whole=has_its_sizes
    )


def _libraries() -> list[str]:
    """Their releases give other tokens from the same files."""
    return [transformers.__version__, tokenizers.__version__]


def _require_unchanged(stamped: list[tuple[str, int, int]], files: list[Path], draft: Path) -> None:
    """A file that is written anew looks cut short to whoever is reading it. A restart may find it whole."""
    for before, now in zip(stamped, stamps(files), strict=True):
        if now[1] > before[1]:  # it may grow for ever
            log.warning("%s grew while it was being tokenized, so its end is left out", now[0])
        elif before != now:
            raise _changed(f"{now[0]} changed while it was being tokenized", draft)


def _changed(what: str, draft: Path) -> Exception:
    discard([kept_beside(draft)])
    return RuntimeError(what)


def _tokenizer_stamps(folder: Path | None) -> list[tuple[str, int, int]] | None:
    if folder is None:
        return None
    found = [*sorted(folder.glob("*.*")), *sorted(folder.glob(f"{MORE_TEMPLATES}/*.jinja"))]
    # `git status` is enough to change .git. Leaving out more would change the keys of tokens that exist.
    return stamps(path for path in found if path.name != ".git" and path.exists())


def _check_once(files: list[Path], data: Data, tokenizer: Any, done: list[Path]) -> None:
    """A part is made only after the check, and keeps its warnings."""
    if done:
        for warning in kept_warnings(done[0]):
            log.warning(warning)
    else:
        _check(files, data, tokenizer)


def _check(files: list[Path], data: Data, tokenizer: Any) -> None:
    """Reading is far quicker than tokenizing, so a fault at the very end is found by reading first."""
    screen = Screen(Renderer(tokenizer)) if data.format == "Chat" else None
    if not screen and tokenizer.eos_token_id is None:
        log.warning("the tokenizer names no eos_token, so nothing marks where a document ends")
    check_names(files)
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
