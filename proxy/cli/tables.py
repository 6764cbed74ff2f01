"""Tables for a terminal, in which a name from a client stays plain text."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNLIMITED_WIDTH = 1000


def console() -> Console:
    return Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def _cell(value: object) -> Text:
    if isinstance(value, int | float):
        return Text(f"{value:,.0f}", justify="right")
    return Text("?", justify="right") if value is None else Text(printable(str(value)))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """None shows as unknown."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        result.add_column(heading, overflow="fold")
    for row in rows:
        result.add_row(*map(_cell, row))
    return result
