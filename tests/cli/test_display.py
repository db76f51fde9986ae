"""What `drawbar run` shows on a terminal."""

import io
import sys

import pytest

from drawbar_cli.local.display import Bar


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_workers_line_passes_the_bar_unchanged(monkeypatch, encoding):
    monkeypatch.setattr(sys, "stdout", Terminal(shown := io.BytesIO(), encoding, write_through=True))
    Bar().write(line := "café\n".encode(encoding))
    assert shown.getvalue() == line
