"""Copies in strides, against a plain model of which tensor has which byte of the file."""

import itertools
import random

import pytest
import torch

from drawbar.checkpoint.spans import Span, Spans
from tests.checkpoint.pretended_gpu import pretend_the_cpu_is_a_gpu

FILE = 400


def random_case(seed, overlapping, device):
    """Tensors of zeros by their offsets, some strided and some empty, and a stretch of the file to copy."""
    choose = random.Random(seed)
    placed, offset = [], choose.randrange(20)
    while offset < FILE:
        size, step = min(choose.choice([0, 3, 16, 40, 150]), FILE - offset), choose.choice([1, 1, 1, 2])
        placed.append((offset, torch.zeros(size * step, dtype=torch.uint8, device=device)[::step]))
        offset += choose.choice([size, size, size + 25, *([0, size // 3] if overlapping else [])])
    return placed, range(choose.randrange(100), choose.randrange(300, FILE + 1), choose.choice([7, 16, 64]))


@pytest.fixture
def gpu(monkeypatch, device):
    if device == "cpu":
        pretend_the_cpu_is_a_gpu(monkeypatch.setattr)
    return torch.empty(0, device=device).device


def copiers(placed, buffer, starts, into_buffer, gpu=None):
    spans = Spans(Span(tensor, offset) for offset, tensor in placed)
    return spans.copiers(buffer[starts.start : starts.stop], starts, into_buffer=into_buffer, gpu=gpu)


def noise(size, seed):
    return torch.randint(1, 256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def check_each_stride(into_buffer, gpu):
    for seed in range(200):
        placed, starts = random_case(seed, not into_buffer, gpu)
        whole, expected = noise(FILE, seed), torch.zeros(FILE, dtype=torch.uint8)
        file = expected.clone() if into_buffer else whole
        held = torch.zeros(FILE, dtype=torch.bool)
        for offset, tensor in placed:
            held[offset : offset + len(tensor)] = True
            if into_buffer:
                tensor.copy_(whole[offset : offset + len(tensor)])
        for start, copy in zip(starts, copiers(placed, file, starts, into_buffer, gpu), strict=True):
            copy()
            done = slice(start, min(start + starts.step, starts.stop))
            expected[done] = (whole * held)[done]
            for offset, tensor in [(0, file)] if into_buffer else placed:
                assert torch.equal(tensor.cpu(), expected[offset : offset + len(tensor)]), (seed, start)


@pytest.mark.parametrize("into_buffer", [True, False])
def test_each_call_copies_its_own_stride_and_no_other_byte(into_buffer):
    check_each_stride(into_buffer, gpu=None)


@pytest.mark.parametrize("into_buffer", [True, False])
def test_so_it_does_on_a_gpu(into_buffer, gpu):
    check_each_stride(into_buffer, gpu)


def test_short_tensors_of_any_dtype_are_queued_in_one_call_and_keep_their_bits(monkeypatch, gpu):
    calls, copy_all = [], torch._foreach_copy_
    monkeypatch.setattr(torch, "_foreach_copy_", lambda *lists, **how: calls.append(copy_all(*lists, **how)))
    sizes = [(torch.float32, 8 + 4 * n) for n in range(300)] + [(torch.bfloat16, 6), (torch.int8, 3)] * 2
    sizes.sort(key=lambda each: -each[0].itemsize)
    offsets = [0, *itertools.accumulate(size for _, size in sizes)]
    tensors = [torch.zeros(size, dtype=torch.uint8, device=gpu).view(dtype) for dtype, size in sizes]
    spans, file = Spans(map(Span, tensors, offsets)), noise(offsets[-1], 0)
    # A snapshot's buffer is on the GPU.
    on_host, on_gpu = torch.zeros_like(file), torch.zeros_like(file, device=gpu)
    for buffer in (file, on_host, on_gpu):
        spans.copy(buffer, 0, len(file), into_buffer=buffer is not file, gpu=gpu)
    assert torch.equal(on_host, file) and torch.equal(on_gpu.cpu(), file)
    assert len(calls) == 3


def test_short_tensors_of_unrelated_subclasses_are_copied(gpu):
    kinds = [type(name, (torch.Tensor,), {}) for name in ("Mask", "Scale")]
    tensors = [torch.zeros(8, dtype=torch.uint8, device=gpu).as_subclass(kind) for kind in kinds]
    spans, file, again = Spans(map(Span, tensors, (0, 8))), noise(16, 0), torch.zeros(16, dtype=torch.uint8)
    spans.copy(file, 0, 16, into_buffer=False, gpu=gpu)
    spans.copy(again, 0, 16, into_buffer=True, gpu=gpu)
    assert torch.equal(again, file)


def test_strides_within_one_plain_tensor_are_bare_moves(monkeypatch):
    slow = []
    monkeypatch.setattr(Spans, "copy", lambda spans, buffer, start, size, **_: slow.append((start, size)))
    placed = [(0, noise(100, 0)), (100, noise(250, 1))]
    for copy in copiers(placed, torch.zeros(FILE, dtype=torch.uint8), range(0, 350, 16), into_buffer=True):
        copy()
    assert slow == [(96, 16), (336, 14)]
