"""Printing. Names from users are shown as plain text, never read as markup or terminal codes."""

import json
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def print_table(rows: Iterable[Sequence[str]], header: Sequence[str] = (), title: str = "") -> None:
    table = Table(*header, box=None, show_header=bool(header), pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    for column in table.columns:
        column.overflow = "fold"
    out = console()
    if not out.is_terminal:
        out.width = 1000  # a row stays on one line for grep
    with out.capture() as captured:
        if title:
            out.print(printable(title), style="bold")
        out.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def duration(seconds: float) -> str:
    """
    >>> duration(0.0000421), duration(0.25), duration(1234)
    ('42.1 us', '250 ms', '1234 s')
    """
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    value = seconds * scale
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"
