"""Gives a new model its first weights. No rank ever holds more than its shard and one whole block."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from drawbar import alive
from drawbar.checkpoint.tensors import Local, Locator
from drawbar.train.config import bad_model
from drawbar.train.schedule import draw
from drawbar.train.skeleton import blocks, build_skeleton


@torch.no_grad()
def randomize(model: Any, seed: int) -> None:
    """The model's own initialization, run on the CPU by every rank alike, whatever the sharding."""
    targets, locate = dict(model.named_parameters()), Locator()
    torch.default_generator.manual_seed(draw(seed, "scalars"))
    # Some activations give their scalars a value only when they are constructed.
    twin = build_skeleton(model.config, real_scalars=True)
    names = {id(parameter): name for name, parameter in twin.named_parameters()}
    _untie_head(twin)
    owners = dict(_owners(twin, twin))

    def initialize(module: nn.Module) -> None:
        if module in owners:
            owners.pop(module)._init_weights(module)

    scratch = torch.empty(0)
    for index, unit in enumerate([*blocks(twin), twin]):
        fresh = [parameter for parameter in unit.parameters() if id(parameter) in names]
        sizes = [parameter.numel() for parameter in fresh]
        # One buffer serves all blocks: allocating and freeing each fragments the heap up to the model's size.
        pieces = scratch.resize_(sum(sizes)).fill_(math.nan).split(sizes)
        for parameter, piece in zip(fresh, pieces, strict=True):
            if not parameter.is_meta:
                piece.copy_(parameter.flatten())
            torch.utils.swap_tensors(parameter, nn.Parameter(piece.view(parameter.shape)))
        torch.default_generator.manual_seed(draw(seed, "weights", index))
        unit.apply(initialize)
        for parameter in fresh:
            name = names.pop(id(parameter))
            if parameter.sum().isnan():
                raise bad_model(f"transformers gives {name} no initial value")
            copy_shard(locate(targets[name], (name,)), parameter)
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.to("meta")))
        alive()


def _untie_head(model: Any) -> None:
    """Or the head's initialization, which comes last, replaces the embedding's."""
    head = model.get_output_embeddings()
    if isinstance(head, nn.Linear) and head.weight is getattr(model.get_input_embeddings(), "weight", None):
        head.weight = nn.Parameter(torch.empty_like(head.weight))


def _owners(module: nn.Module, owner: Any) -> Iterator[tuple[nn.Module, Any]]:
    """Each module with the nearest transformers model around it, which knows how to initialize it."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    yield module, owner
    for child in module.children():
        yield from _owners(child, owner)


def copy_shard(local: Local, whole: torch.Tensor) -> None:
    if local.box.volume:
        local.tensor.copy_(whole[local.box.slices()])
