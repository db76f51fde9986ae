"""Finds a model's weights among the tensors of its published files. It works on names and shapes alone.

transformers runs some models in another layout than it publishes, such as all of a layer's experts in one
weight. Only transformers knows the rules, and its own loader follows them for the whole model at once.
"""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.distributed.fsdp import FSDPModule
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    dot_natural_key,
    rename_source_key,
)

from drawbar.checkpoint.boxes import Box, Shape
from drawbar.train.config import bad_model


class Piece(NamedTuple):
    """A stored tensor that is part of a weight as it stands, so that a rank can read just what it needs."""

    key: str
    box: Box  # with one more dimension than the stored tensor, where the weight is a stack


@dataclass
class Conversion:
    """Stored tensors from which transformers computes one weight or a few."""

    model: Any
    name: str  # of the first weight
    converter: Any
    keys: dict[str, list[str]] = field(default_factory=dict)  # by the converter's pattern that they match

    def run(self, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, keys in self.keys.items():
            for key in keys:
                converter.add_tensor(self.name, key, pattern, read(key))
        made = converter.convert(self.name, model=self.model, config=self.model.config)
        made = made[0] if isinstance(made, tuple) else made  # transformers 5.0 adds its errors
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


class Translation(NamedTuple):
    pieces: dict[str, list[Piece]]
    conversions: list[Conversion]


def translate(model: Any, stored: Mapping[str, Shape]) -> Translation:
    """Refuses tensors that are missing or misshapen, before any is read."""
    twin = _unsharded_twin(model)
    renamed, conversions = _sort_out(twin, stored)
    pieces = {name: [Piece(key, Box.whole(stored[key]))] for name, key in renamed.items()}
    found = {name: stored[key] for name, key in renamed.items()}
    computed = []
    for conversion in conversions:
        found |= _shapes_made(conversion, stored)
        if stack := list(_stacked(conversion, stored)):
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


def _sort_out(model: Any, stored: Mapping[str, Shape]) -> tuple[dict[str, str], list[Conversion]]:
    """The keys that are only renamed, by their weights' names, and the conversions of the rest."""
    state, prefix = model.state_dict(), model.base_model_prefix
    rules = get_model_conversion_mapping(model)
    renamings: list[Any] = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    renamed: dict[str, str] = {}
    conversions: dict[str, Conversion] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name in state and pattern is None:
            renamed.setdefault(name, key)
        elif name in state and pattern is not None:
            conversion = conversions.setdefault(name, Conversion(model, name, by_pattern[pattern]))
            conversion.keys.setdefault(pattern, []).append(key)
    return renamed, list(conversions.values())


def _shapes_made(conversion: Conversion, stored: Mapping[str, Shape]) -> dict[str, Shape]:
    try:
        made = conversion.run(lambda key: torch.empty(stored[key], device="meta"))
    except Exception as error:  # each of transformers' operations refuses in its own way
        cause = str(error).partition("\n")[0]
        raise bad_model(f"the stored tensors for {conversion.name} do not fit together: {cause}") from error
    return {name: tuple(tensor.shape) for name, tensor in made.items()}


def _stacked(conversion: Conversion, stored: Mapping[str, Shape]) -> Iterator[Piece]:
    """Where each expert's tensors lie in their weight. Nothing, for a conversion that does anything else."""
    match conversion.converter.operations:
        case [MergeModulelist(dim=0)]:
            joined = 1
        case [MergeModulelist(dim=0), Concatenate(dim=joined)] if joined > 0:
            pass
        case _:
            return
    offset = 0
    for keys in filter(None, map(conversion.keys.get, conversion.converter.source_patterns)):
        size = (1, *stored[keys[0]])
        corner = [offset if dimension == joined else 0 for dimension in range(1, len(size))]
        yield from (Piece(key, Box((expert, *corner), size)) for expert, key in enumerate(keys))
        offset += size[joined]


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
