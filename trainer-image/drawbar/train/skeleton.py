"""A model whose weights take no memory yet, and gets it one block at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from drawbar.train.config import blaming_the_model


def build_skeleton(config: Any, real_scalars: bool = False) -> Any:
    """Parameters are on the meta device. Buffers are real: no checkpoint holds the rotary frequencies."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or (real_scalars and parameter.numel() == 1):
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with blaming_the_model(), nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)


def blocks(model: Any) -> list[nn.Module]:
    """The model's repeated layers: the units of compilation and of initialization."""
    return list(_named_layers(model, model)) or list(_listed_layers(model))


def separable_blocks(model: Any) -> Iterator[nn.Module]:
    """The units of sharding. A weight that several blocks use is left to the model, which holds them all."""
    uses = _uses(model)

    def separable(layers: Iterable[nn.Module]) -> Iterator[nn.Module]:
        for layer in layers:
            alone = all(uses[weight] == count for weight, count in _uses(layer).items())
            yield from [layer] if alone else separable(_named_layers(layer, model))

    return separable(blocks(model))


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))


def _named_layers(module: nn.Module, model: Any) -> Iterator[nn.Module]:
    for child in module.children():
        named = type(child).__name__ in (model._no_split_modules or ())
        yield from [child] if named else _named_layers(child, model)


def _listed_layers(module: nn.Module) -> Iterator[nn.Module]:
    """For a model that does not name its layers' class."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from _listed_layers(child)


def allocate(module: nn.Module, device: torch.device) -> None:
    """Gives memory, not values, to the module's parameters that have none. Tied ones stay tied."""
    for parameter in [each for each in module.parameters() if each.is_meta]:
        empty = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
        torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))
