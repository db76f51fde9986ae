"""A rank's progress: what the script reports and how long steps take, read without waiting for a GPU."""

import math
import statistics
import time
from collections import deque
from typing import Any

import torch

from drawbar.checkpoint.tensors import local_part
from drawbar_api import wire

Number = float | torch.Tensor
WINDOW = 20  # steps


class Meter:
    """Only the training thread changes it; any thread may call `progress`."""

    def __init__(self, rank: int) -> None:
        self.step = 0
        self.total_steps: int | None = None
        self.kept_seconds = self.saving_seconds = 0.0
        self.not_finite = ""
        self._rank = rank
        self._began = time.perf_counter()
        self._losses: dict[str, float] = {}
        self._tokens: float | None = None
        self._recent: deque[tuple[float, float | None]] = deque(maxlen=WINDOW)  # seconds and tokens
        self._in_flight: deque[tuple[torch.cuda.Event, str, int, torch.Tensor]] = deque()

    def report(self, name: str, value: Number) -> None:
        if isinstance(value, torch.Tensor):
            # Of a DTensor, this rank's part: the whole would take a collective.
            value = local_part(value).detach()
            if value.numel() != 1:
                raise ValueError(f"{name} must be one number, not a tensor of shape {tuple(value.shape)}")
            if value.is_cuda:
                copy, copied = value.to("cpu", non_blocking=True), torch.cuda.Event()
                copied.record(torch.cuda.current_stream(value.device))
                self._in_flight.append((copied, name, self.step, copy))
                return
        self._take(name, self.step, float(value))

    def collect(self, wait: bool) -> None:
        while self._in_flight and (wait or self._in_flight[0][0].query()):
            copied, name, step, copy = self._in_flight.popleft()
            copied.synchronize()
            self._take(name, step, float(copy))

    def begin_step(self) -> None:
        self._began = time.perf_counter()

    def end_step(self) -> None:
        seconds = time.perf_counter() - self._began
        self.collect(wait=False)
        self._recent.append((seconds, self._tokens))
        self._tokens = self._tokens and 0.0
        self.kept_seconds += seconds
        self.step += 1

    def progress(self, compute_seconds: float | None) -> wire.Progress:
        recent = self._recent.copy()
        counted = [(seconds, tokens) for seconds, tokens in recent if tokens is not None]
        seconds, tokens = (sum(column) for column in zip(*counted, strict=True)) if counted else (0, 0)
        losses: dict[str, Any] = self._losses.copy()
        return wire.Progress(
            self.step,
            self.total_steps,
            tokens_per_second=tokens / seconds if seconds else None,
            step_seconds=statistics.median(each for each, _ in recent) if recent else 0,
            compute_seconds=compute_seconds,
            kept_seconds=self.kept_seconds,
            saving_seconds=self.saving_seconds,
            **losses,
        )

    def _take(self, name: str, step: int, value: float) -> None:
        if not math.isfinite(value):
            if name == "loss" and not self.not_finite:
                self.not_finite = f"the loss of step {step + 1} is {value} on rank {self._rank}"
        elif name == "tokens":
            self._tokens = (self._tokens or 0) + value
        else:
            self._losses[name] = value
