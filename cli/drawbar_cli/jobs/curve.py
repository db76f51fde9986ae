"""The loss over the steps that were seen, drawn in Braille dots: two across and four down in a character."""

import math
from itertools import pairwise

_MOST_POINTS = 2000
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))
_BLANK = 0x2800


class Curve:
    def __init__(self) -> None:
        self.points: list[tuple[int, float]] = []

    def add(self, step: int, loss: float) -> None:
        # After a restore, the steps beyond it never happened.
        self.points = [point for point in self.points if point[0] < step]
        if len(self.points) >= _MOST_POINTS:
            self.points = self.points[::2]
        if math.isfinite(loss):
            self.points.append((step, loss))

    def draw(self, width: int, height: int) -> list[str]:
        """`height` lines and one for the steps, or none before there are two points."""
        if len(self.points) < 2:
            return []
        steps, losses = zip(*self.points, strict=True)
        top, bottom = f"{max(losses):.4g}", f"{min(losses):.4g}"
        margin = max(len(top), len(bottom))
        columns = max(width - margin - 2, 2)
        across, down = _spread(steps, 2 * columns), _spread(tuple(-loss for loss in losses), 4 * height)
        cells = [[_BLANK] * columns for _ in range(height)]
        for (x0, y0), (x1, y1) in pairwise(zip(across, down, strict=True)):
            length = max(x1 - x0, abs(y1 - y0), 1)
            for along in range(length + 1):
                x, y = round(x0 + (x1 - x0) * along / length), round(y0 + (y1 - y0) * along / length)
                cells[y // 4][x // 2] |= _DOTS[x % 2][y % 4]
        labels = [top, *[""] * (height - 2), bottom]
        lines = [
            f"{label:>{margin}} │{''.join(map(chr, row))}" for label, row in zip(labels, cells, strict=True)
        ]
        first, last = f"step {steps[0]:,}", f"{steps[-1]:,}"
        return [*lines, " " * (margin + 2) + first + f" {last}".rjust(columns - len(first))]


def _spread(values: tuple[float, ...], dots: int) -> list[int]:
    # Halved, so that the distance between two finite numbers is finite too.
    low, high = min(values) / 2, max(values) / 2
    return [
        round((value / 2 - low) / (high - low) * (dots - 1)) if high > low else dots // 2 for value in values
    ]
