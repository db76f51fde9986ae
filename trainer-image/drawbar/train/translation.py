"""Finds each of a model's weights among the tensors of its files, from their names and shapes alone."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.fsdp import FSDPModule

from drawbar.checkpoint.boxes import Box, Shape
from drawbar.checkpoint.conversions import Conversion, Piece, sort_out
from drawbar.train.config import bad_model


class Translation(NamedTuple):
    pieces: dict[str, list[Piece]]
    conversions: list[Conversion]


def translate(model: Any, stored: Mapping[str, Shape]) -> Translation:
    """Refuses tensors that are missing or misshapen, before any is read."""
    renamed, conversions = sort_out(_unsharded_twin(model), stored)
    pieces = {name: [Piece(key, Box.whole(stored[key]))] for name, key in renamed.items()}
    found = {name: stored[key] for name, key in renamed.items()}
    computed = []
    for conversion in conversions:
        found |= _shapes_made(conversion, stored)
        if stack := list(conversion.pieces(stored)):
            pieces[conversion.name] = stack
        else:
            computed.append(conversion)
    _check_complete(model, found)
    return Translation(pieces, computed)


def _unsharded_twin(model: Any) -> Any:
    """transformers finds its rules by the model's class, which FSDP2 replaces."""
    original: Any = next(kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule))
    with torch.device("meta"):
        return original(model.config)


def _shapes_made(conversion: Conversion, stored: Mapping[str, Shape]) -> dict[str, Shape]:
    try:
        made = conversion.run(lambda key: torch.empty(stored[key], device="meta"))
    except Exception as error:  # each of transformers' operations refuses in its own way
        cause = str(error).partition("\n")[0]
        raise bad_model(f"the stored tensors for {conversion.name} do not fit together: {cause}") from error
    return {name: tuple(tensor.shape) for name, tensor in made.items()}


def _check_complete(model: Any, found: Mapping[str, Shape]) -> None:
    state = model.state_dict(keep_vars=True)
    for name, shape in found.items():
        if name in state and shape != state[name].shape:
            needed = list(state[name].shape)
            raise bad_model(f"its weights give {name} the shape {list(shape)}, and its config.json {needed}")
    # By identity, since a tied weight is stored under only one of its names.
    given = {id(tensor) for name, tensor in state.items() if name in found}
    optional = model._keys_to_ignore_on_load_missing or ()
    given |= {id(each) for name, each in model.named_buffers() if any(re.search(p, name) for p in optional)}
    if missing := [name for name, tensor in state.items() if id(tensor) not in given]:
        raise bad_model(f"its weights lack {len(missing)} tensors, such as {missing[0]}")
