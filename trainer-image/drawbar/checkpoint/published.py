"""The names and shapes under which a model is published, where transformers runs it under others."""

import collections
import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from drawbar.checkpoint.boxes import Box
from drawbar.checkpoint.configs import as_given, parse_config
from drawbar.checkpoint.conversions import sort_out
from drawbar.checkpoint.errors import StateMismatch
from drawbar.checkpoint.tensors import TORCH_DTYPES
from drawbar.checkpoint.values import dtype_name

# No conversion joins the weights of two layers.
_LAYER = re.compile(r".*?\.\d+\.|")


class Published(NamedTuple):
    key: str
    shape: tuple[int, ...]
    dtype: str
    sources: tuple[str, ...]  # what `convert` needs to make it
    part: Box | None  # of its one source, if it needs no converting


class Publisher:
    """Converts as `save_pretrained` does, but a layer at a time."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        try:
            parsed = parse_config(config)
            self._model = _build_on_meta(parsed)
            self.config = as_given(config_as_built(self._model, parsed), config)
        except Exception as error:  # transformers refuses a config with errors of many kinds
            cause = str(error).strip().partition("\n")[0][:200]
            raise StateMismatch(f"the config gives no causal language model: {cause}") from error
        self._expected = self._model.state_dict(keep_vars=True)
        self._names_of = _all_names(self._expected)

    def is_tied(self, key: str) -> bool:
        return len(self._names_of.get(key, ())) > 1

    def plan(self, weights: Mapping[str, tuple[tuple[int, ...], str]]) -> Iterator[Published]:
        """From each weight's shape and dtype. Those with the same sources come together."""
        name = type(self._model).__name__
        layers: dict[str, dict[str, torch.Tensor]] = collections.defaultdict(dict)
        for key, (shape, dtype) in weights.items():
            if key not in self._expected or self._expected[key].shape != shape:
                raise StateMismatch(f"the config's {name} has no weight {key} of shape {list(shape)}")
            layers[_LAYER.findall(key)[0]][key] = torch.empty(shape, dtype=TORCH_DTYPES[dtype], device="meta")
        for key, names in self._names_of.items():
            if weights.keys().isdisjoint(names):
                raise StateMismatch(f"the config's {name} has a weight {key} that was not saved")
        planned = [each for layer in layers.values() for each in self._plan_layer(layer)]
        return self._unstacked(planned)

    def _plan_layer(self, layer: dict[str, torch.Tensor]) -> Iterator[Published]:
        unused = {id(tensor): key for key, tensor in layer.items()}
        made = {}
        for key, tensor in self.convert(layer).items():
            if source := unused.pop(id(tensor), None):
                yield Published(key, *_kind(tensor), (source,), Box.whole(tensor.shape))
            else:
                made[key] = _kind(tensor)
        sources = tuple(unused.values())
        yield from (Published(key, *kind, sources, None) for key, kind in made.items())

    def _unstacked(self, planned: list[Published]) -> Iterator[Published]:
        """An expert is a part of its stack and needs no converting. Stacks are most of such a model."""
        shapes = {each.key: each.shape for each in planned if each.part is None}
        conversions = sort_out(self._model, shapes)[1]
        parts = {key: (each.name, box) for each in conversions for key, box in each.pieces(shapes)}
        stacks = {name for name, _ in parts.values()}
        for each in planned:
            if each.key in parts:
                stack, box = parts[each.key]
                yield each._replace(sources=(stack,), part=box)
            else:
                yield each._replace(sources=tuple(name for name in each.sources if name not in stacks))

    def convert(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        converted: dict[str, torch.Tensor] = revert_weight_conversion(self._model, tensors)
        return converted


def config_as_built(model: Any, config: Any) -> Any:
    """Servers pick their class by `architectures`. Of some multimodal models, only the text part is built."""
    # A text part that transformers cannot build by itself keeps the config around it.
    built = copy.deepcopy(model.config if type(model.config) in MODEL_FOR_CAUSAL_LM_MAPPING else config)
    built.architectures = [type(model).__name__]
    return built


def _build_on_meta(config: Any) -> Any:
    # Left to the config, the attention could be a kernel that transformers fetches and runs.
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager", trust_remote_code=False)


def _all_names(weights: Mapping[str, torch.Tensor]) -> dict[str, list[str]]:
    """For each weight, all the names that it has."""
    names: dict[int, list[str]] = {}
    for key, tensor in weights.items():
        names.setdefault(id(tensor), []).append(key)
    return {key: keys for keys in names.values() for key in keys}


def _kind(tensor: torch.Tensor) -> tuple[tuple[int, ...], str]:
    return tuple(tensor.shape), dtype_name(tensor.dtype)
