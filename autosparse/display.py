"""Text for people. Names from users stay plain text: never markup, terminal codes or formulas."""

import csv
import io
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_SHADES = " ░▒▓█"
_CONTRAST = 32


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def table(rows: Iterable[Sequence[str]], header: Sequence[str] = (), title: str = "") -> str:
    from rich.console import Console  # imported late, since that draws from the user's `random`
    from rich.table import Table

    grid = Table(*header, box=None, show_header=bool(header), pad_edge=False)
    for row in rows:
        grid.add_row(*map(printable, row))
    for column in grid.columns:
        column.overflow = "fold"
    out = Console(markup=False, highlight=False, emoji=False, force_jupyter=False)
    if not out.is_terminal:
        out.width = 1000  # a row stays on one line for grep
    with out.capture() as captured:
        if title:
            out.print(printable(title), style="bold")
        out.print(grid)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def csv_text(rows: Iterable[Mapping[str, Any]], header: Sequence[str]) -> str:
    """Return rows as CSV. Text that a spreadsheet would take for a formula gets a leading apostrophe.

    >>> csv_text([{"name": "=1+1", "config": {"tile": 8}}], ["name", "config"]).splitlines()
    ['name,config', '\\'=1+1,"{""tile"": 8}"']
    """

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            looks_like_formula = value.lstrip().startswith(("=", "+", "-", "@"))
            return f"'{printable(value)}" if looks_like_formula else printable(value)
        return json.dumps(value) if isinstance(value, dict | list) else value

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([header, *([cell(row[name]) for name in header] for row in rows)])
    return text.getvalue()


def shades(
    counts: Sequence[Sequence[int]], density: float, levels: int = len(_SHADES) - 1
) -> list[list[int]]:
    """Map the entries in each cell of a matrix to shades, from 0 for none to `levels`.

    The shade is the root of a cell's share of the fullest one. So that an evenly sparse matrix is not drawn
    solid, the fullest counts as at least `_CONTRAST` times the mean, or else as a dense cell if that is less.

    >>> shades([[5, 5]], density=0.0004), shades([[5, 5]], density=1), shades([[99, 1, 0, 0]], density=0.25)
    ([[1, 1]], [[4, 4]], [[4, 1, 0, 0]])
    """
    cells = [count for line in counts for count in line]
    mean = sum(cells) / max(len(cells), 1)
    most = max(*cells, mean / max(density, 1 / _CONTRAST), 1) if cells else 1
    return [[math.ceil(levels * math.sqrt(count / most)) for count in line] for line in counts]


def picture(counts: Sequence[Sequence[int]], density: float) -> str:
    """Draw a grid of counts with block characters.

    >>> print(picture([[9, 0], [1, 4]], density=0.3))
    ┌────┐
    │██  │
    │▒▒▓▓│
    └────┘
    """
    lines = ["".join(2 * _SHADES[level] for level in line) for line in shades(counts, density)]
    edge = "─" * len(lines[0]) if lines else ""
    return "\n".join([f"┌{edge}┐", *(f"│{line}│" for line in lines), f"└{edge}┘"])


def printable(text: str) -> str:
    """Replace control characters, which could act on a terminal, with question marks."""
    return "".join(character if character.isprintable() else "?" for character in text)


def duration(seconds: float | None) -> str:
    """Format a time with about three significant digits.

    >>> duration(0.0000421), duration(0.25), duration(1234)
    ('42.1 us', '250 ms', '1234 s')
    """
    if seconds is None:
        return "-"
    if seconds < 1e-3:
        value, unit = seconds * 1e6, "us"
    elif seconds < 1:
        value, unit = seconds * 1e3, "ms"
    else:
        value, unit = seconds, "s"
    if value < 10:
        return f"{value:.2f} {unit}"
    return f"{value:.1f} {unit}" if value < 100 else f"{value:.0f} {unit}"


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"
