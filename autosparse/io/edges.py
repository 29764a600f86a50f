"""Edge lists: SNAP's text, CSV and TSV. An edge from i to j is the entry in row i and column j."""

from __future__ import annotations

import itertools
import re
from contextlib import suppress
from typing import Any

import numpy as np

from autosparse.errors import InputError
from autosparse.io.edge_heads import NUMBER, RENUMBER, Head
from autosparse.io.entries import Entries, from_triangle
from autosparse.io.limits import require_room
from autosparse.io.options import Options
from autosparse.io.text import Line, Table, lines_of
from autosparse.pattern import MAX_SIZE

_SNAP_COUNT = re.compile(r"#\s*Nodes:\s*\d+\s+Edges:\s*(\d+)", re.IGNORECASE)
_HEAD_LINES = 200  # in which the first edge must come
_IDS = f"an id is a whole number from 0 to {MAX_SIZE - 1:,}, unless renumber=True (or --renumber) is given"


def read_edges(content: Any, options: Options) -> Entries:
    lines = list(itertools.islice(lines_of(content), _HEAD_LINES))
    head = Head.of(lines, options)
    table, (source, target, *weights) = _read(content, head, options.renumber)
    for line in lines:
        if (claim := _SNAP_COUNT.match(line.text)) and len(source) < int(claim[1]):
            raise table.line_of(len(source) - 1).refusal(
                f"the file is cut off here, after {len(source):,} of line {line.number}'s {claim[1]} edges"
            )
    nodes, source, target = (_renumbered if options.renumber else _numbered)(table, source, target)
    if not head.has_header and len(head.columns) == 2 and not any(map(NUMBER.fullmatch, head.ids)):
        _require_an_edge(head.first, source, target)
    try:
        shape = require_room((nodes, nodes), len(source))
    except InputError as error:
        raise InputError(f"{error}: {RENUMBER}") from None
    return from_triangle(shape, source, target, next(iter(weights), None), "general")


def _read(content: Any, head: Head, renumber: bool) -> tuple[Table, list[np.ndarray]]:
    first, width, weighted = head.first, len(head.fields), len(head.columns) == 3
    decimal = _decimal_mark(content, first, head.separator) if weighted else "."
    expected = f"{width} fields" + ", with a number as the weight" * weighted

    def with_ids(dtype: str) -> tuple[Table, list[np.ndarray]]:
        dtypes = dict(zip(head.columns, (dtype, dtype, "float64"), strict=False))
        table = Table(content, first.start, first.number, head.separator, width, dtypes, decimal)
        return table, table.columns(expected if renumber else f"{expected}; {_IDS}")

    whole = all(id.lstrip("+-").isdecimal() for id in head.ids)
    if not renumber:
        if head.separator == ";" and any(re.fullmatch(r"\d+\.\d{3}", id) for id in head.ids):
            raise first.refusal("the point could mark decimals or thousands: write ids as plain digits")
        return with_ids("int32" if whole else "float64")
    if whole:
        with suppress(InputError):  # a later id may be a word
            return with_ids("int64")
    return with_ids("string")


def _require_an_edge(first: Line, source: np.ndarray, target: np.ndarray) -> None:
    """Two words on the first line look like a header, unless one of them comes again."""
    ends = [source[0], target[0]]
    if len(source) > 1 and not (np.isin(source[1:], ends).any() or np.isin(target[1:], ends).any()):
        raise first.refusal(
            "this could be a header or an edge. If it is a header, give its names with columns= "
            "(or --columns). If not, add a header that says source and target"
        )


def _decimal_mark(content: Any, first: Line, separator: str) -> str:
    """A comma is one only where it can be nothing else."""
    if separator == "," or content.find(b",", first.start) < 0:
        return "."
    if re.compile(rb"\d,(\d{1,2}|\d{4,})(?!\d)|\b0,\d").search(content, first.start):
        return ","
    if re.compile(rb"\d,\d").search(content, first.start):
        raise InputError(
            "its commas could mark decimals or thousands: write decimals with a point, and no thousands"
        )
    return "."


def _numbered(table: Table, source: np.ndarray, target: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
    for ids in (source, target):
        if ids.dtype.kind == "f" or ids.view(np.uint32).max() >= MAX_SIZE:
            right = (ids >= 0) & (ids < MAX_SIZE) & (ids == np.floor(ids))
            table.require(right, _IDS)
    source, target = source.astype(np.int32, copy=False), target.astype(np.int32, copy=False)
    return 1 + int(max(source.max(), target.max())), source, target


def _renumbered(table: Table, source: np.ndarray, target: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
    ids = np.concatenate([source, target])
    if ids.dtype.kind == "O":
        ids = np.strings.strip(ids.astype("T"), ' "')
        table.require((ids != "").reshape(2, -1).all(axis=0), "an id is missing")
    names, numbers = np.unique(ids, return_inverse=True)
    return len(names), numbers[: len(source)], numbers[len(source) :]
