"""The objects that a script hands to `Run`, and what some kinds of them need."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from drawbar.checkpoint.tensors import local_part
from drawbar.run.generators import Generators

RANDOM = "random_generators"

FolderCall = Callable[[Path], object]


@dataclass(frozen=True)
class State:
    objects: dict[str, Any]
    save: FolderCall | None
    load: FolderCall | None
    watched: dict[str, nn.Module] = field(default_factory=dict)  # models that `save` takes care of

    def __post_init__(self) -> None:
        if (self.save is None) != (self.load is None):
            raise TypeError("Run needs both save= and load=, or neither")
        if RANDOM in self.objects:
            raise TypeError(f"{RANDOM} is the name under which Run keeps the generators: choose another")
        for name, value in self.objects.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                hint = ": use torchdata's StatefulDataLoader" if isinstance(value, DataLoader) else ""
                raise TypeError(
                    f"Run has no option named {name}, and cannot keep it as state, because "
                    f"{type(value).__name__} has no state_dict and load_state_dict{hint}"
                )

    def require_saveable(self) -> None:
        """accelerate's wrapper has `state_dict`, whatever it wraps."""
        for name, value in self.objects.items():
            if isinstance(value, DataLoader) and not getattr(value, "use_stateful_dataloader", True):
                raise TypeError(
                    f"{name} was prepared by accelerate, and has no position to save: "
                    "use torchdata's StatefulDataLoader with a DistributedSampler, and do not prepare it"
                )

    @property
    def whole(self) -> dict[str, Any]:
        return {**self.objects, RANDOM: Generators()}

    @property
    def modules(self) -> dict[str, nn.Module]:
        return {name: value for name, value in self.objects.items() if isinstance(value, nn.Module)}

    @property
    def per_rank(self) -> tuple[str, ...]:
        own = [
            name
            for name, value in self.objects.items()
            if isinstance(value, DataLoader) or hasattr(value, "load_resized")
        ]
        return (*own, RANDOM)

    @contextlib.contextmanager
    def restoring_loaders(self) -> Iterator[None]:
        """A StatefulDataLoader applies a loaded state only when it next makes an iterator.

        That would draw from torch's generator after it has been restored, and leave an iterator that
        the script already holds at the start of the data.
        """
        loaders = [value for value in self.objects.values() if isinstance(value, DataLoader)]
        held = [loader._iterator for loader in loaders]
        yield
        generators = Generators().state_dict()
        for loader, old in zip(loaders, held, strict=True):
            if getattr(loader, "next_iter_state", None) is None:
                continue
            loader.state_dict()  # type: ignore[attr-defined]  # makes the iterator that `iter` will return
            new = loader._iterator
            if old is not None and type(old) is type(new):
                old.__dict__, new.__dict__ = new.__dict__, old.__dict__
                loader._iterator = old
        Generators().load_state_dict(generators)

    def first_weight_not_finite(self) -> str | None:
        """A step's loss is from before its update, so a finite loss does not vouch for the weights."""
        names, ends = [], []
        for key, module in (self.modules | self.watched).items():
            for name, parameter in module.named_parameters(prefix=key):
                local = local_part(parameter).detach()
                if (
                    parameter.requires_grad
                    and local.numel()
                    and local.dtype in _CHECKED
                    and not local.is_meta
                ):
                    names.append(name)
                    ends.append(torch.aminmax(local))
        pairs = zip(names, ends, strict=True)
        return next((name for name, pair in pairs if not all(map(math.isfinite, pair))), None)

    def warn_of_inexact_resume(self) -> None:
        for name, module in (self.modules | self.watched).items():
            ddp = getattr(module, "_orig_mod", module)
            if (
                isinstance(ddp, DistributedDataParallel)
                and ddp.process_group.size() > 2  # a sum of two is the same in either order
                and (ddp.static_graph or not ddp.find_unused_parameters)
                and not getattr(ddp, "_comm_hooks", None)
            ):
                warnings.warn(
                    f"{name} will not resume bit for bit: DistributedDataParallel regroups its gradients "
                    "after its first step, which changes the rounding. Pass find_unused_parameters=True "
                    "(without static_graph), or use FSDP2.",
                    stacklevel=4,
                )


_CHECKED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
