"""Copies between tensors and a buffer that holds a stretch of a file, whatever the tensors' strides."""

import bisect
import ctypes
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch.overrides import has_torch_function_unary

from drawbar.checkpoint import cuda
from drawbar.checkpoint.boxes import Box, Shape, boxes_of_range

# Handing the GIL from lane to lane takes longer than a copy of this size.
_SHORT_COPY = 64 << 10
_memmove_with_gil = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memmove", ctypes.CDLL(None))
)
# torch lets go of the GIL even to make a view, so lanes that make many take turns.
_making_views = threading.Lock()


class Span:
    """The bytes of a file that belong to `tensor`.

    At `offset` the file holds a row-major array of `shape`, and `tensor` is the part `box` of that array.
    """

    __slots__ = ("_box", "_flat", "_offset", "_shape", "end", "start", "tensor")

    def __init__(self, tensor: torch.Tensor, offset: int, shape: Shape = (), box: Box | None = None) -> None:
        self.tensor = tensor
        if box is None:
            self.start, self.end = offset, offset + tensor.nbytes
        else:
            first, last = box.flat_range(shape)
            self.start, self.end = (offset + index * tensor.element_size() for index in (first, last))
        plain = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
        self._flat = plain and self.end - self.start == tensor.nbytes
        self._offset, self._shape, self._box = offset, shape, box

    def copy(self, buffer: torch.Tensor, position: int, size: int, *, into_buffer: bool, queue: bool) -> None:
        """Copies what this span has among the `size` bytes of the file from `position`, which `buffer` holds.

        With `queue`, a GPU's copy may still be under way on the current stream when this returns.
        """
        if self.moves_as_bytes(buffer):
            low, high = self._clipped(position, size)
            # Unlike copy_, this does not wake torch's thread pool, which the training is using.
            move = _memmove_with_gil if high - low <= _SHORT_COPY else ctypes.memmove
            ours, theirs = self.tensor.data_ptr() + low - self.start, buffer.data_ptr() + low - position
            move(*((theirs, ours) if into_buffer else (ours, theirs)), high - low)
            return
        for part, stored in self.pairs(buffer, position, size):
            target, source = (stored, part) if into_buffer else (part, stored)
            target.copy_(source, non_blocking=queue)

    def movers(
        self, buffer: torch.Tensor, position: int, starts: range, *, into_buffer: bool
    ) -> list[Callable[[], object]]:
        """A bare memmove for each stride. The span must move as bytes, and hold all of every stride."""
        ours, theirs = self.tensor.data_ptr() - self.start, buffer.data_ptr() - position
        target, source = (theirs, ours) if into_buffer else (ours, theirs)
        return [partial(ctypes.memmove, target + start, source + start, starts.step) for start in starts]

    def moves_as_bytes(self, buffer: torch.Tensor) -> bool:
        return self._flat and self.tensor.is_cpu and buffer.is_cpu

    def queues_with_others(self, gpu: torch.device) -> bool:
        """A subclass does not: torch refuses a call that holds two unrelated ones."""
        short = self._flat and self.end - self.start <= _SHORT_COPY
        return short and self.tensor.device == gpu and not has_torch_function_unary(self.tensor)

    def pairs(
        self, buffer: torch.Tensor, position: int, size: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """What `copy` moves, as views of the tensor and of the buffer."""
        low, high = self._clipped(position, size)
        window = buffer[low - position : high - position]
        if self._flat:
            raw = self.tensor.as_strided((self.tensor.numel(),), (1,)).view(torch.uint8)
            whole = (low, high) == (self.start, self.end)
            yield raw if whole else raw[low - self.start : high - self.start], window
            return
        shape = self._shape if self._box else tuple(self.tensor.shape)
        own = self._box or Box.whole(shape)
        elements = window.view(self.tensor.dtype)
        first = (low - self._offset) // self.tensor.element_size()
        done = 0
        for box in boxes_of_range(shape, first, first + len(elements)):
            if common := box.overlap(own):
                stored = elements[done : done + box.volume].view(box.size)
                yield self.tensor[common.within(own).slices()], stored[common.within(box).slices()]
            done += box.volume

    def _clipped(self, position: int, size: int) -> tuple[int, int]:
        return max(self.start, position), min(self.end, position + size)


class Spans:
    """The spans of one file."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.all = sorted((span for span in spans if span.end > span.start), key=lambda span: span.start)
        self._starts = [span.start for span in self.all]
        # Spans overlap where tensors that were saved tied are loaded apart.
        self._reach = []
        reach = 0
        for span in self.all:
            self._reach.append(reach := max(reach, span.end))

    def copy(
        self, buffer: torch.Tensor, position: int, size: int, *, into_buffer: bool, gpu: torch.device | None
    ) -> None:
        """`gpu` is the device on whose current stream copies are queued. They are over when this ends."""
        short = []
        try:
            for span in self.among(position, size):
                if gpu is not None and span.queues_with_others(gpu):
                    short.append(span)
                else:
                    queue = gpu is not None and span.tensor.device == gpu
                    span.copy(buffer, position, size, into_buffer=into_buffer, queue=queue)
            if short:
                _queue_together(short, buffer, position, size, into_buffer)
        finally:
            cuda.drain(gpu)

    def among(self, position: int, size: int) -> list[Span]:
        """The spans that have some of the `size` bytes from `position`."""
        first = bisect.bisect_right(self._reach, position)
        last = bisect.bisect_left(self._starts, position + size)
        return [span for span in self.all[first:last] if span.end > position]

    def copiers(
        self, buffer: torch.Tensor, starts: range, *, into_buffer: bool, gpu: torch.device | None
    ) -> list[Callable[[], object]]:
        """`copy` in strides, as a call for each. `buffer` holds the file from the first of `starts`.

        A plain tensor is looked up once for all its strides: calling `copy` for each costs much CPU time.
        """
        position, stride = starts.start, starts.step
        calls: list[Callable[[], object]] = []
        while len(calls) < len(starts):
            start = starts[len(calls)]
            span, end = self._alone_at(start)
            whole = range(start, min(end, starts.stop) - stride + 1, stride)
            if span and whole and span.moves_as_bytes(buffer):
                calls += span.movers(buffer, position, whole, into_buffer=into_buffer)
            else:
                part, size = buffer[start - position :], min(stride, starts.stop - start)
                calls.append(partial(self.copy, part, start, size, into_buffer=into_buffer, gpu=gpu))
        return calls

    def _alone_at(self, position: int) -> tuple[Span | None, int]:
        """The span that alone has this byte, if there is one, and where it stops being alone."""
        index = bisect.bisect_right(self._starts, position) - 1
        if index < 0 or bisect.bisect_right(self._reach, position) != index:
            return None, position
        return self.all[index], min([self.all[index].end, *self._starts[index + 1 : index + 2]])


def _queue_together(
    spans: list[Span], buffer: torch.Tensor, position: int, size: int, into_buffer: bool
) -> None:
    """In one call, during which the next lane has the GIL."""
    with _making_views:
        pairs = [pair for span in spans for pair in span.pairs(buffer, position, size)]
    parts, stored = zip(*pairs, strict=True)
    torch._foreach_copy_(*((stored, parts) if into_buffer else (parts, stored)), non_blocking=True)
