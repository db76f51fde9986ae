"""What checkpoints must know of optimizers, which accept state that they then fail on, and change some."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from drawbar.checkpoint.errors import StateMismatch
from drawbar.checkpoint.targets import Targets
from drawbar.checkpoint.tensors import is_dtensor
from drawbar.checkpoint.values import KeyPath, StoredTensor, dotted

# Not all settings, since each release of torch adds some.
_TELLING_SETTINGS = ("betas", "momentum", "eps", "alpha", "rho")
_SHAPED_LIKE_THE_PARAMETER = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def wraps_sharded(target: Any, *states: Any) -> bool:
    """Whether it is no `Optimizer`, but acts as one of DTensors, and has such `states`."""
    return (
        all(isinstance(each, Mapping) and isinstance(each.get("state"), Mapping) for each in states)
        and isinstance(getattr(target, "param_groups", None), list)
        and any(map(is_dtensor, parameters_of(target)))
    )


def is_torchs_own(optimizer: Optimizer) -> bool:
    """Others may give the same names to other things, such as moments of low rank."""
    return type(optimizer).__module__.startswith("torch.optim.")


def require_same_kind(saved_group: Mapping[str, Any], optimizer: Optimizer, path: KeyPath) -> None:
    for name in _TELLING_SETTINGS:
        if name in optimizer.defaults and name not in saved_group:
            raise StateMismatch(
                f"{dotted(path)} is {type(optimizer).__name__}, but was saved by an optimizer with no {name}"
            )


def require_shapes(
    saved: Mapping[str, Any], parameter: torch.Tensor, targets: Targets, path: KeyPath
) -> None:
    for name in _SHAPED_LIKE_THE_PARAMETER:
        stored = saved.get(name)
        if (
            isinstance(stored, StoredTensor)
            and (shape := targets.record(stored.name).shape) != parameter.shape
        ):
            raise StateMismatch(
                f"{dotted((*path, name))} was saved as {list(shape)}, "
                f"but its parameter is {list(parameter.shape)}"
            )


def undo_casts(saved: Mapping[str, Any], loaded: dict[str, Any]) -> None:
    """torch casts state to its parameter's dtype, which rounds the float32 moments of bfloat16 weights."""
    for key, value in saved.items():
        cast = loaded.get(key)
        if key != "step" and isinstance(value, torch.Tensor) and isinstance(cast, torch.Tensor):
            loaded[key] = cast if cast.dtype == value.dtype else value.to(cast.device)
