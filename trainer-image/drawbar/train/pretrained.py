"""Reads pretrained weights into a model that may be sharded. Each rank reads its own part."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from drawbar import alive
from drawbar.checkpoint.boxes import Box, Shape
from drawbar.checkpoint.conversions import Piece
from drawbar.checkpoint.tensors import Local, Locator
from drawbar.train.config import blaming_the_model
from drawbar.train.translation import translate
from drawbar.train.weight_files import weight_files
from drawbar.train.weights import copy_shard

log = logging.getLogger(__name__)

# Pages that were read count against this process until their file is mapped anew, which parses its whole
# header. So a file stays mapped until this many bytes were read for each tensor that the header lists.
_MAPPED_PER_TENSOR = 64 << 10


class _Files:
    def __init__(self, folder: Path) -> None:
        self.shapes: dict[str, Shape] = {}
        self._paths: dict[str, Path] = {}
        self._mapped: Path | None = None
        self._room = 0
        for path in weight_files(folder):
            with blaming_the_model(), safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    self.shapes[key], self._paths[key] = tuple(file.get_slice(key).get_shape()), path
            alive()

    def read(self, key: str, box: Box | None = None) -> torch.Tensor:
        if self._paths[key] != self._mapped or self._room <= 0:
            self._mapped, self._file = self._paths[key], safe_open(self._paths[key], "pt")
            self._room = len(self._file.keys()) * _MAPPED_PER_TENSOR
        tensor: torch.Tensor = self._file.get_slice(key)[(box and box.slices()) or ...]
        self._room -= math.prod(self.shapes[key]) * tensor.itemsize  # a few columns touch every page
        alive()
        return tensor


@torch.no_grad()
def load_pretrained(model: Any, folder: Path) -> None:
    files = _Files(folder)
    translation = translate(model, files.shapes)
    state, locate = model.state_dict(keep_vars=True), Locator()
    first_names: dict[int, str] = {}
    for name in filter(translation.pieces.__contains__, state):
        local, first = locate(state[name], (name,)), first_names.setdefault(id(state[name]), name)
        for held, stored in _shared(local, translation.pieces[name], files):
            if first == name:
                held.copy_(stored)
            elif not torch.equal(held, stored.to(held)):
                log.warning(
                    "config.json ties %s to %s, but the files give it other values, which are not used. "
                    "To keep them, set tie_word_embeddings to false",
                    name,
                    first,
                )
    for conversion in translation.conversions:
        for name, whole in conversion.run(files.read).items():
            if name in state:
                copy_shard(locate(state[name], (name,)), whole)


def _shared(local: Local, pieces: list[Piece], files: _Files) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The elements of each piece that are this rank's: in its memory, and in the file."""
    for piece in pieces:
        if (box := local.box.overlap(piece.box)) is not None:
            start, size = box.within(piece.box)
            stacked = len(size) - len(files.shapes[piece.key])
            stored = files.read(piece.key, Box(start[stacked:], size[stacked:]))
            yield local.tensor[box.within(local.box).slices()], stored.reshape(size)
