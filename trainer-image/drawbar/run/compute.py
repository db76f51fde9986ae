"""The time in a step that a rank computes, as opposed to waiting for its peers.

In synchronous training every rank's step takes as long as the slowest one's, so only this can name a
straggler. Ranks wait in two places: before a forward pass (DDP's buffers, FSDP's parameters) and all
through the backward pass, where waiting and computing cannot be told apart. Hooks mark both, and the
rest of the step counts. On a GPU the marks are events on the training stream.
"""

import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from drawbar.run.meter import WINDOW

Mark = Any  # a time, or a CUDA event
_MAX_MARKS = 10_000


class _Hook:
    """A copy of a model, or a pickled one, gets a hook that does nothing."""

    def __init__(self, call: Callable[..., None] | None = None) -> None:
        self.call = call

    def __call__(self, *arguments: Any) -> None:
        if not torch.compiler.is_compiling() and self.call is not None:
            self.call(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class ComputeClock:
    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._handles: list[Any] = []
        self._cuda = False
        self._marks: list[Mark] = []  # the starts and ends of the spans that count, in turn
        self._waits = 0  # they nest: checkpointed layers run their forward inside the backward pass
        self._saw_backward = False
        self._unread: deque[list[Mark]] = deque(maxlen=WINDOW)
        self._recent: deque[float] = deque(maxlen=WINDOW)
        for model in models:
            self.watch(model)

    @property
    def seconds(self) -> float | None:
        """Of a typical recent step. None unless a DDP or FSDP2 model has made a few."""
        recent = self._recent.copy()
        return statistics.median(recent) if len(recent) >= 3 else None

    def begin_step(self) -> None:
        if self._handles:
            self._marks, self._waits, self._saw_backward = [self._mark()], 0, False

    def end_step(self) -> None:
        if self._saw_backward and not self._waits and len(self._marks) < _MAX_MARKS:
            self._unread.append([*self._marks, self._mark()])
        while self._unread and (not self._cuda or self._unread[0][-1].query()):
            marks = self._unread.popleft()
            spans = zip(marks[::2], marks[1::2], strict=True)
            self._recent.append(sum(a.elapsed_time(b) / 1000 if self._cuda else b - a for a, b in spans))

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()

    def watch(self, model: nn.Module) -> None:
        # No model can be sharded unless this has been imported, and importing it takes a while.
        sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
        root = None
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                inner = module.module
            elif isinstance(module, sharded):
                inner = module
            else:
                continue
            root = module if root is None else root
            self._handles += [
                module.register_forward_pre_hook(_Hook(self._wait), prepend=True),
                inner.register_forward_pre_hook(_Hook(self._go_on)),
            ]
        if root is not None:
            self._cuda = any(parameter.is_cuda for parameter in root.parameters())
            self._handles.append(root.register_forward_hook(_Hook(self._watch_backward), prepend=True))

    def _mark(self) -> Mark:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _wait(self, *_: Any) -> None:
        self._waits += 1
        if self._waits == 1 and len(self._marks) < _MAX_MARKS:
            self._marks.append(self._mark())

    def _go_on(self, *_: Any) -> None:
        if self._waits:  # else the script has called the module inside DDP by itself
            self._waits -= 1
            if not self._waits and len(self._marks) < _MAX_MARKS:
                self._marks.append(self._mark())

    def _watch_backward(self, module: nn.Module, inputs: Any, output: Any) -> None:
        for leaf in [output] if isinstance(output, torch.Tensor) else tree_leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(self._backward_begins)

    def _backward_begins(self, gradient: torch.Tensor) -> None:
        self._saw_backward = True
        self._wait()
        # DDP and FSDP do their last waiting in callbacks of their own, so this one queues again to be last.
        engine = torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: engine.queue_callback(self._go_on))
