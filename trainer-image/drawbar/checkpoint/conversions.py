"""How a model's weights are made from the tensors that it is published as.

transformers runs some models in another layout than it publishes, such as all of a layer's experts in one
weight. Only transformers knows the rules, and its own loader follows them for the whole model at once.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    dot_natural_key,
    rename_source_key,
)

from drawbar.checkpoint.boxes import Box, Shape


class Piece(NamedTuple):
    """A published tensor that lies in a weight as it is, so that any part of it can be copied by itself."""

    key: str
    box: Box  # with one more dimension than the tensor, where the weight is a stack


@dataclass
class Conversion:
    """Published tensors from which transformers computes one weight or a few."""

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

    def pieces(self, shapes: Mapping[str, Shape]) -> Iterator[Piece]:
        """Where each expert's tensors lie in the weight. Nothing, if the conversion does more than stack."""
        match self.converter.operations:
            case [MergeModulelist(dim=0)]:
                joined = 1
            case [MergeModulelist(dim=0), Concatenate(dim=joined)] if joined > 0:
                pass
            case _:
                return
        offset = 0
        for keys in filter(None, map(self.keys.get, self.converter.source_patterns)):
            size = (1, *shapes[keys[0]])
            corner = [offset if dimension == joined else 0 for dimension in range(1, len(size))]
            yield from (Piece(key, Box((expert, *corner), size)) for expert, key in enumerate(keys))
            offset += size[joined]


def sort_out(model: Any, keys: Iterable[str]) -> tuple[dict[str, str], list[Conversion]]:
    """The keys that are at most renamed, by their weights' names, and the conversions of the rest."""
    state, prefix = model.state_dict(), model.base_model_prefix
    rules = get_model_conversion_mapping(model)
    renamings: list[Any] = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    renamed: dict[str, str] = {}
    conversions: dict[str, Conversion] = {}
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name not in state:
            continue
        if pattern is None:
            renamed.setdefault(name, key)
        else:
            conversion = conversions.setdefault(name, Conversion(model, name, by_pattern[pattern]))
            conversion.keys.setdefault(pattern, []).append(key)
    return renamed, list(conversions.values())
