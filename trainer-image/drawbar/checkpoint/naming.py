"""Names for weights and optimizer state that stay the same however a model is wrapped or sharded."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from drawbar.checkpoint.values import KeyPath, dotted

_WRAPPER_ATTRIBUTES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def _without_wrappers(key: str) -> tuple[str, ...]:
    return tuple(part for part in key.split(".") if part and part not in _WRAPPER_ATTRIBUTES)


def bare_names(keys: Collection[str]) -> dict[str, str]:
    """For the keys of a wrapper's `state_dict`, where no module tells which wrapper it was."""
    names = {key: ".".join(_without_wrappers(key)) for key in keys}
    while True:
        weights = {key: name for key, name in names.items() if name != "n_averaged"}  # AveragedModel's count
        if not weights or not all(name.startswith("module.") for name in weights.values()):
            return names
        names = {key: name.removeprefix("module.") for key, name in weights.items()}


class Unwrapper:
    """Turns a module's own keys into those of the bare model."""

    def __init__(self, module: nn.Module) -> None:
        # `module` is also an ordinary attribute name, so it is dropped only under a wrapper.
        self._wrapped = {
            (*_without_wrappers(name), "module")
            for name, child in module.named_modules()
            if isinstance(child, _DATA_PARALLEL)
        }

    def __call__(self, key: str) -> str:
        parts = _without_wrappers(key)
        if self._wrapped:
            parts = tuple(part for end, part in enumerate(parts, 1) if parts[:end] not in self._wrapped)
        return ".".join(parts)


def _modules(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, nn.Module]]:
    if isinstance(value, nn.Module):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _modules(item, (*path, key))


class ParameterNames:
    """Names an optimizer's parameters after their place in the modules of the same state."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._names: dict[int, str] | None = None

    def of(self, optimizer: Optimizer) -> list[list[str | int]]:
        """For each group, its parameters' names. A parameter of no module goes by its position."""
        if self._names is None:
            self._names = {}
            for path, module in sorted(_modules(self._state, ()), key=lambda found: dotted(found[0])):
                _reshard(module)
                unwrapped = Unwrapper(module)
                for key, parameter in module.named_parameters():
                    self._names.setdefault(id(parameter), dotted((*path, unwrapped(key))))
        groups: list[list[str | int]] = []
        position = 0
        for group in optimizer.param_groups:
            parameters = enumerate(group["params"], position)
            groups.append([self._names.get(id(parameter), index) for index, parameter in parameters])
            position += len(group["params"])
        return groups


def _reshard(module: nn.Module) -> None:
    """After a forward pass alone, FSDP2 shows gathered parameters, and not those that an optimizer has."""
    for child in module.modules():
        if hasattr(type(child), "_get_fsdp_state"):
            child.reshard()  # type: ignore[operator]
