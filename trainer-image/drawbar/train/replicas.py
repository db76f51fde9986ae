"""DDP that resumes bit for bit, and holds the gradients only once."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Replica(DistributedDataParallel):
    def __init__(self, model: nn.Module) -> None:
        learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # DDP replaces the gradients that it finds with views of its buckets, and tells them no other way.
        for parameter in learned:
            parameter.grad = torch.empty_like(parameter)
        # Its successor is not in every supported torch.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*broadcast_buffers")
            super().__init__(
                model,
                init_sync=False,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                # Or DDP regroups its buckets after the first step, and a resumed job sums in another order.
                find_unused_parameters=True,
            )
        self._views: dict[torch.Tensor, torch.Tensor] = {
            parameter: parameter.grad for parameter in learned if parameter.grad is not None
        }
        model.zero_grad()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulates in the buckets, where DDP would keep a second set of gradients until the last pass.

        Zeroed views would do too, but the optimizer would then move weights that a step skips.
        """
        with super().no_sync(), contextlib.ExitStack() as hooks:
            for parameter in self._views:
                if parameter.grad is None:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._move_to_bucket))
            yield

    def _move_to_bucket(self, parameter: torch.Tensor) -> None:
        view = self._views[parameter]
        if parameter.grad is not None and parameter.grad is not view:
            parameter.grad = view.copy_(parameter.grad)
