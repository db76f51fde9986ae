"""Matches saved values with the state that is to receive them.

Matching changes nothing, so a mismatch leaves the state as it was. Each match returns a function, to be
called once the tensors have been read, that finishes the job and gives the value.
"""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from drawbar.checkpoint import optimizers
from drawbar.checkpoint.containers import children, is_sequence, like, refill
from drawbar.checkpoint.errors import StateMismatch
from drawbar.checkpoint.handover import hand_to_module, hand_to_object
from drawbar.checkpoint.naming import ParameterNames, Unwrapper
from drawbar.checkpoint.targets import Targets
from drawbar.checkpoint.tensors import is_dtensor
from drawbar.checkpoint.values import KeyPath, StoredBytes, StoredTensor, dotted, is_stateful

Finish = Callable[[], Any]


def require_same_keys(saved: Collection[Any], wanted: Collection[Any], where: str, advice: str = "") -> None:
    problems = []
    if missing := [key for key in wanted if key not in saved]:
        problems.append(f"the checkpoint lacks {_some(missing)}")
    if unused := [key for key in saved if key not in wanted]:
        problems.append(f"nothing would receive the saved {_some(unused)}{advice}")
    if problems:
        raise StateMismatch(f"{where} does not match: {'; '.join(problems)}")


def _some(keys: list[Any]) -> str:
    return ", ".join(map(repr, keys[:5])) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")


def loads_in_place(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or is_stateful(value) or any(map(loads_in_place, children(value)))


def _has_tensors(saved: Any) -> bool:
    return isinstance(saved, StoredTensor) or any(map(_has_tensors, children(saved)))


class Matcher:
    def __init__(self, targets: Targets, state: Mapping[str, Any]) -> None:
        self._targets = targets
        self._parameter_names = ParameterNames(state)

    def into(self, saved: Any, target: Any, path: KeyPath) -> Finish:
        """Fills the caller's own tensors, objects and containers."""
        if isinstance(target, torch.Tensor) and isinstance(saved, StoredTensor):
            self._targets.fill(saved.name, target, path)
            return lambda: target
        if isinstance(target, nn.Module) and isinstance(saved, Mapping):
            return self._module(saved, target, path)
        if isinstance(target, Optimizer) and isinstance(saved, Mapping):
            return self._optimizer(saved, target, path)
        if is_stateful(target) and not isinstance(target, nn.Module | Optimizer):
            return self.stateful(saved, target, path, reuse=_has_tensors(saved))
        if not loads_in_place(target):
            finish = self.rebuilt(saved, None, path)
            return lambda: refill(target, finish())
        if isinstance(target, Mapping) and isinstance(saved, Mapping):
            return self._mapping(saved, target, path)
        if isinstance(target, list | tuple | deque) and is_sequence(saved) and len(saved) == len(target):
            items = [self.into(saved[index], item, (*path, index)) for index, item in enumerate(target)]
            return lambda: refill(target, like(saved, [finish() for finish in items]))
        raise StateMismatch(f"{dotted(path)} is {_kind(target)}, but was saved as {_kind(saved)}")

    def rebuilt(self, saved: Any, old: Any, path: KeyPath, parameter: torch.Tensor | None = None) -> Finish:
        """Makes the value anew, but in the memory of the tensors of `old` where they fit."""
        if isinstance(saved, StoredTensor):
            if is_dtensor(old):
                self._targets.fill(saved.name, old, path)
            elif not isinstance(old, torch.Tensor) or self._targets.try_to_fill(saved.name, old, path):
                old = self._targets.new(saved, path, parameter)
            return lambda: old
        if isinstance(saved, StoredBytes):
            return self._targets.new_bytes(saved, path)
        if isinstance(saved, Mapping):
            known = old if isinstance(old, Mapping) else {}
            entries = {
                key: self.rebuilt(item, known.get(key), (*path, key), parameter)
                for key, item in saved.items()
            }
            return lambda: type(saved)({key: finish() for key, finish in entries.items()})  # type: ignore[call-arg]
        if is_sequence(saved):
            before = dict(enumerate(old)) if is_sequence(old) else {}
            items = [self.rebuilt(item, before.get(i), (*path, i), parameter) for i, item in enumerate(saved)]
            return lambda: like(saved, [finish() for finish in items])
        return lambda: saved

    def stateful(self, saved: Any, target: Any, path: KeyPath, reuse: bool) -> Finish:
        """Calls `state_dict` only to `reuse` its tensors: it can make a loader start its workers."""
        old = target.state_dict() if reuse else None
        if optimizers.wraps_sharded(target, saved, old):
            value = self._wrapped_optimizer(saved, old, target, path)
        else:
            value = self.rebuilt(saved, old, path)

        def finish() -> Any:
            if reuse:
                hand_to_object(target, value())
            else:
                target.load_state_dict(value())
            return target

        return finish

    def _wrapped_optimizer(self, saved: Any, old: Any, wrapper: Any, path: KeyPath) -> Finish:
        """A fresh one has no state that would show how to shard what was saved."""
        parameters = dict(enumerate(optimizers.parameters_of(wrapper)))
        state = {
            index: self.rebuilt(
                value, old["state"].get(index), (*path, "state", index), parameters.get(index)
            )
            for index, value in saved["state"].items()
        }
        rest = self.rebuilt({**saved, "state": None}, old, path)
        return lambda: {**rest(), "state": {index: finish() for index, finish in state.items()}}

    def _mapping(self, saved: Mapping[Any, Any], target: Mapping[Any, Any], path: KeyPath) -> Finish:
        # Plain values may come and go. Tensors may not.
        wanted = {key for key, item in target.items() if key in saved or loads_in_place(item)}
        offered = {key for key, item in saved.items() if key in target or _has_tensors(item)}
        require_same_keys(offered, wanted, dotted(path))
        entries = {key: self.into(item, target.get(key), (*path, key)) for key, item in saved.items()}
        # The script may have built something in this order, such as an optimizer's list of parameters.
        return lambda: refill(target, {key: finish() for key, finish in entries.items()}, reorder=False)

    def _module(self, saved: Mapping[str, Any], module: nn.Module, path: KeyPath) -> Finish:
        unwrapped = Unwrapper(module)
        own = module.state_dict()
        keys = {unwrapped(key): key for key in own}
        require_same_keys(saved, keys, dotted(path))
        entries = {
            key: (self.rebuilt if key.endswith("_extra_state") else self.into)(
                saved[name], own[key], (*path, name)
            )
            for name, key in keys.items()
        }

        def finish() -> nn.Module:
            own.update({key: finish_entry() for key, finish_entry in entries.items()})
            hand_to_module(module, own, path)
            return module

        return finish

    def _optimizer(self, saved: Mapping[str, Any], optimizer: Optimizer, path: KeyPath) -> Finish:
        """Builds the state from what was saved. A fresh optimizer has none to go by."""
        saved_groups = saved.get("param_groups", [])
        if "state" not in saved or len(saved_groups) != len(optimizer.param_groups):
            raise StateMismatch(
                f"{dotted(path)} has {len(optimizer.param_groups)} parameter groups, "
                f"but was saved with {len(saved_groups)}"
            )
        parameters = optimizers.parameters_of(optimizer)
        checked = optimizers.is_torchs_own(optimizer)
        by_position = all(isinstance(name, int) for group in saved_groups for name in group["params"])
        positions: dict[str | int, int] = {}
        groups = []
        for number, names in enumerate(self._parameter_names.of(optimizer)):
            indexes = list(range(len(positions), len(positions) + len(names)))
            wanted = dict(zip(indexes if by_position else names, indexes, strict=True))
            advice = " (parameters are named after the modules in the same state)"
            where = f"parameter group {number} of {dotted(path)}"
            require_same_keys(dict.fromkeys(saved_groups[number]["params"]), wanted, where, advice)
            if checked:
                optimizers.require_same_kind(saved_groups[number], optimizer, path)
            positions.update(wanted)
            groups.append({**saved_groups[number], "params": indexes})

        state = {}
        for name, value in saved["state"].items():
            parameter = parameters[positions[name]] if name in positions else None
            # A parameter of no module may be an object's, which can resize it as it loads.
            if checked and isinstance(name, str) and parameter is not None and isinstance(value, Mapping):
                optimizers.require_shapes(value, parameter, self._targets, (*path, "state", name))
            old = None if parameter is None else optimizer.state.get(parameter)
            state[positions.get(name, name)] = self.rebuilt(value, old, (*path, "state", name), parameter)
        rest = self.rebuilt({**saved, "param_groups": groups, "state": None}, None, path)

        def finish() -> Optimizer:
            values = {index: finish_entry() for index, finish_entry in state.items()}
            optimizer.load_state_dict({**rest(), "state": values})
            for index, parameter in enumerate(parameters):
                if isinstance(values.get(index), Mapping):
                    optimizers.undo_casts(values[index], optimizer.state[parameter])
            return optimizer

        return finish


def _kind(value: Any) -> str:
    if isinstance(value, StoredTensor | torch.Tensor):
        return "a tensor"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if is_sequence(value) else "")
