"""Calls `load_state_dict` with tensors that may be the module's or the object's own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from drawbar.checkpoint.errors import StateMismatch
from drawbar.checkpoint.tensors import fingerprint, is_dtensor, local_part
from drawbar.checkpoint.values import KeyPath, dotted

_LARGEST_COPIED = 16 << 20
_LOADING_METHODS = (
    "state_dict",
    "_save_to_state_dict",
    "load_state_dict",
    "_load_from_state_dict",
    "set_extra_state",
)


def hand_to_module(module: nn.Module, state: Mapping[str, Any], path: KeyPath) -> None:
    # The tensors are in place already, and the call takes time quadratic in a module's children.
    if not any(map(_takes_part_in_loading, module.modules())):
        return
    if _overrides(module, "load_state_dict"):
        module.load_state_dict(state)
        return
    # Its state may leave weights out, such as frozen ones, or give them other names.
    if unknown := module.load_state_dict(state, strict=False).unexpected_keys:
        now = module.state_dict()
        for key in unknown:
            if _identity(now.get(key)) != _identity(state.get(key)):
                raise StateMismatch(f"{dotted(path)} gives {key!r} in state_dict, and does not take it back")


def hand_to_object(target: Any, state: Any) -> None:
    """An object that clears its tensors before it copies into them would clear what it is given too."""
    tensors = _tensors(state)
    if not tensors or sum(tensor.nbytes for tensor in tensors) > _LARGEST_COPIED:
        target.load_state_dict(state)
        return
    copy = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), state)
    before = _prints(tensors)
    target.load_state_dict(state)
    changed = (each for each, old, new in zip(tensors, before, _prints(tensors), strict=True) if old != new)
    if any((each.eq(0) | each.isinf()).all() for each in changed):
        target.load_state_dict(copy)


def _tensors(state: Any) -> list[torch.Tensor]:
    """Of plain tensors alone: ranks that hold DTensors may have to call `load_state_dict` equally often."""
    found = [leaf for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor)]
    return [] if any(map(is_dtensor, found)) else found


def _prints(tensors: list[torch.Tensor]) -> list[str]:
    return [fingerprint(tensor.detach(), thorough=True) for tensor in tensors]


def _identity(value: Any) -> object:
    """A tensor that is given again in the same memory is the module's own, and has been filled."""
    if isinstance(value, torch.Tensor):
        return local_part(value).data_ptr()
    return repr(value)


def _takes_part_in_loading(module: nn.Module) -> bool:
    hooks = (module._state_dict_hooks, module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks)
    return any(hooks) or any(_overrides(module, name) for name in _LOADING_METHODS)


def _overrides(module: nn.Module, method: str) -> bool:
    return method in vars(module) or getattr(type(module), method) is not getattr(nn.Module, method)
