"""Gives a model its first weights. No rank ever holds more than its shard and one whole block."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from drawbar import alive
from drawbar.train.cache import made_once, stamps
from drawbar.train.config import bad_model, blaming_the_model
from drawbar.train.schedule import draw
from drawbar.train.skeleton import blocks, build_skeleton


@torch.no_grad()
def randomize(model: Any, seed: int) -> None:
    """The model's own initialization, run on the CPU by every rank alike, whatever the sharding."""
    targets = dict(model.named_parameters())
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
            _copy_shard(targets[name], parameter)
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


@torch.no_grad()
def load_pretrained(model: Any, folder: Path, cache: Path) -> None:
    files = _weight_files(folder)
    if _read_shards(model, files):
        return
    # Some models are published in another layout than they run in, such as one tensor for each expert.
    # Only transformers knows the translation, so one rank has it done for all.
    converted = made_once(
        cache, "weights", stamps(files), "converting the weights", lambda out: _convert(model, folder, out)
    )
    if not _read_shards(model, sorted(converted.iterdir())):
        raise bad_model(f"the weights in {folder} do not fit its config.json")


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    with blaming_the_model():
        names = (
            json.loads(index.read_text())["weight_map"].values() if index.exists() else ["model.safetensors"]
        )
    files = [folder / name for name in sorted(set(names))]
    for path in files:
        if not path.exists():
            raise bad_model(f"it has no {path.name}. Weights are read from safetensors, never from pickles")
    return files


def _read_shards(model: Any, files: list[Path]) -> bool:
    """False, with nothing read, unless the files hold every tensor under the model's own names and shapes."""
    with contextlib.ExitStack() as stack:
        stored: dict[str, tuple[Path, str, list[int]]] = {}
        for path in files:
            with blaming_the_model():
                file = stack.enter_context(safe_open(path, "pt"))
            stored |= {name: (path, name, file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    state = model.state_dict(keep_vars=True)
    # By identity, since a tied weight is stored under only one of its names.
    sources: dict[int, tuple[torch.Tensor, Path, str]] = {}
    for name, tensor in state.items():
        source = stored.get(name) or stored.get(name.removeprefix(f"{model.base_model_prefix}."))
        if source and source[2] == list(tensor.shape):
            sources.setdefault(id(tensor), (tensor, *source[:2]))
    if any(id(tensor) not in sources for tensor in state.values()):
        return False
    for tensor, path, name in sources.values():
        # Mapped anew for each tensor, or the pages read would stay counted against this process.
        with safe_open(path, "pt") as file:
            _copy_shard(tensor, file.get_slice(name))
        alive()
    return True


def _convert(model: Any, folder: Path, out: Path) -> None:
    with blaming_the_model():
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, config=model.config, dtype="auto", use_safetensors=True, output_loading_info=True
        )
    whole, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise bad_model(f"the weights in {folder} lack {len(missing)} tensors, such as {missing[0]}")
    for index, (name, tensor) in enumerate(whole.state_dict().items()):
        save_file({name: tensor.contiguous()}, out / f"{index}.safetensors")


def _copy_shard(target: torch.Tensor, whole: Any) -> None:
    """FSDP2 cuts the first dimension as `torch.chunk` does, over the last dimension of its mesh."""
    if isinstance(target, DTensor):
        mesh, local = target.device_mesh, target.to_local()
        start = mesh.get_local_rank(mesh.ndim - 1) * math.ceil(len(target) / mesh.size(mesh.ndim - 1))
        if len(local):
            local.copy_(whole[start : start + len(local)])
    else:
        target.copy_(whole[...])
