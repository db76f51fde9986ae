"""Copies in strides, against a plain model of which tensor has which byte of the file."""

import random

import pytest
import torch

from drawbar.checkpoint.spans import Span, Spans

FILE = 400


def random_case(seed, overlapping):
    """Tensors of zeros by their offsets, some strided and some empty, and a stretch of the file to copy."""
    choose = random.Random(seed)
    placed, offset = [], choose.randrange(20)
    while offset < FILE:
        size, step = min(choose.choice([0, 3, 16, 40, 150]), FILE - offset), choose.choice([1, 1, 1, 2])
        placed.append((offset, torch.zeros(size * step, dtype=torch.uint8)[::step]))
        offset += choose.choice([size, size, size + 25, *([0, size // 3] if overlapping else [])])
    return placed, range(choose.randrange(100), choose.randrange(300, FILE + 1), choose.choice([7, 16, 64]))


def copiers(placed, buffer, starts, into_buffer):
    spans = Spans(Span(tensor, offset) for offset, tensor in placed)
    return spans.copiers(buffer[starts.start : starts.stop], starts, into_buffer=into_buffer, gpu=None)


def noise(size, seed):
    return torch.randint(1, 256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("into_buffer", [True, False])
def test_each_call_copies_its_own_stride_and_no_other_byte(into_buffer):
    for seed in range(200):
        placed, starts = random_case(seed, overlapping=not into_buffer)
        whole, expected = noise(FILE, seed), torch.zeros(FILE, dtype=torch.uint8)
        file = expected.clone() if into_buffer else whole
        held = torch.zeros(FILE, dtype=torch.bool)
        for offset, tensor in placed:
            held[offset : offset + len(tensor)] = True
            if into_buffer:
                tensor.copy_(whole[offset : offset + len(tensor)])
        for start, copy in zip(starts, copiers(placed, file, starts, into_buffer), strict=True):
            copy()
            done = slice(start, min(start + starts.step, starts.stop))
            expected[done] = (whole * held)[done]
            for offset, tensor in [(0, file)] if into_buffer else placed:
                assert torch.equal(tensor, expected[offset : offset + len(tensor)]), (seed, start)


def test_strides_within_one_plain_tensor_are_bare_moves(monkeypatch):
    slow = []
    monkeypatch.setattr(Spans, "copy", lambda spans, buffer, start, size, **_: slow.append((start, size)))
    placed = [(0, noise(100, 0)), (100, noise(250, 1))]
    for copy in copiers(placed, torch.zeros(FILE, dtype=torch.uint8), range(0, 350, 16), into_buffer=True):
        copy()
    assert slow == [(96, 16), (336, 14)]
