"""A table for a terminal of any width. Rich by itself would cut every name and number a little."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Column, Table
from rich.text import Text

_GAP = 2


@dataclass(frozen=True)
class FittedTable:
    """The last column is cut to the room that is left. Then `expendable` ones go, in that order."""

    headings: Sequence[str]
    rows: Sequence[Mapping[str, Text]]
    expendable: Sequence[str]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        *shown, last = self.headings
        widths = {each: max([len(each), *(row[each].cell_len for row in self.rows)]) for each in shown}

        def room() -> int:
            return options.max_width - sum(widths[each] + _GAP for each in shown) + _GAP

        for heading in self.expendable:
            if room() < 0:
                shown.remove(heading)
        columns = [Column(heading, overflow="fold") for heading in shown]
        if room() - _GAP >= len(last):
            columns.append(Column(last, no_wrap=True, overflow="ellipsis", max_width=room() - _GAP))
            shown.append(last)
        table = Table(*columns, box=None, pad_edge=False)
        for row in self.rows:
            table.add_row(*(row[heading] for heading in shown))
        yield table
