"""Edge lists: SNAP's and KONECT's text, CSV and TSV. An edge from i to j is the entry in row i, column j."""

from __future__ import annotations

import itertools
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from autosparse.errors import InputError
from autosparse.matrix.entries import Entries, from_triangle
from autosparse.matrix.io.edge_ambiguity import refuse_if_ambiguous
from autosparse.matrix.io.edge_layout import COLUMNS, DENSE, AmbiguousFile, EdgeLayout, table_lines
from autosparse.matrix.io.konect import Declaration
from autosparse.matrix.io.limits import require_room
from autosparse.matrix.io.options import Options
from autosparse.matrix.io.text import Line, Table, decimal_mark, lines_of, with_quoted_breaks_hidden
from autosparse.matrix.pattern import MAX_SIZE

_SNAP_COUNT = re.compile(r"#\s*Nodes:\s*\d+\s+Edges:\s*(\d+)", re.IGNORECASE)
_HEAD_LINES, _HEAD_BYTES = 200, 1 << 22  # in which the first edge must come

Numbered = tuple[tuple[int, int], np.ndarray, np.ndarray]  # the shape, the rows and the columns


def read_edges(content: Any, options: Options) -> Entries:
    """Read an edge list. An error suggests `renumber` only if that option would get past it."""
    start = with_quoted_breaks_hidden(bytes(content[:_HEAD_BYTES]), ",;\t|")
    lines = list(itertools.islice(lines_of(start), _HEAD_LINES))
    rows = table_lines(lines, named=options.renumber)
    if not options.renumber and len(rows) < 2 and not any(re.search(r"\d", row.text) for row in rows):
        raise InputError("it holds no edges")
    try:
        return _read(content, lines, options)
    except AmbiguousFile:
        raise
    except InputError as error:
        if options.renumber or not _renumbering_helps(content, lines, options):
            raise
        raise InputError(f"{error}; for ids that are names, pass renumber=True (or --renumber)") from None


def _renumbering_helps(content: Any, lines: list[Line], options: Options) -> bool:
    try:
        _read(content, lines, replace(options, renumber=True))
    except InputError as error:
        return isinstance(error, AmbiguousFile)  # which a further option settles
    return True


def _read(content: Any, lines: list[Line], options: Options) -> Entries:
    konect = Declaration.find(content)
    layout = EdgeLayout.of(lines, options, is_konect=konect is not None)
    table, columns = _parse(content, layout, options.renumber)
    source, target = columns[:2]
    weights = columns[2] if len(columns) == 3 else None
    snap_counts = [int(match[1]) for line in lines if (match := _SNAP_COUNT.match(line.text))]
    konect_count = konect.edges if konect else None
    if len(source) < (declared := max([*snap_counts, konect_count or 0])):
        raise table.line_of(len(source) - 1).error(
            f"the file is cut off here, after {len(source):,} of the {declared:,} edges that it declares"
        )
    if konect and options.bipartite and konect.kind != "bip":
        raise InputError(f"it is declared {konect.kind}, which does not go with bipartite")
    is_bipartite = konect.kind == "bip" if konect else options.bipartite
    if options.renumber:
        shape, row, col = _renumbered(table, source, target, is_bipartite)
    else:
        shape, row, col = _numbered(table, source, target, konect)
        if not is_bipartite:
            shape = max(shape), max(shape)
    if konect:
        _check_declaration(konect, table, row, col, None if options.columns else weights)
    elif len(source) not in snap_counts:
        refuse_if_ambiguous(layout, columns, options)
    is_symmetric = konect is not None and konect.kind == "sym"
    require_room(shape, 2 * len(row) if is_symmetric else len(row))
    return from_triangle(shape, row, col, weights, "symmetric" if is_symmetric else "general")


def _parse(content: Any, layout: EdgeLayout, renumber: bool) -> tuple[Table, list[np.ndarray]]:
    """Parse the source, the target and any weight of every edge."""
    first, width, weighted = layout.first, len(layout.fields), len(layout.columns) == 3
    decimal = decimal_mark(content, first, layout.separator) if weighted else "."
    expected = f"{width} fields" if renumber else f"{width} fields, with whole numbers as ids"
    if weighted:
        expected += ", and a number as the weight"

    def with_ids(dtype: str) -> tuple[Table, list[np.ndarray]]:
        dtypes = dict(zip(layout.columns, (dtype, dtype, "float64"), strict=False))
        table = Table(content, first.start, first.number, layout.separator, width, dtypes, decimal)
        return table, table.columns(expected)

    whole = all(id.lstrip("+-").isdecimal() for id in layout.ids)
    if not renumber:
        if layout.separator == ";" and any(re.fullmatch(r"\d+\.\d{3}", id) for id in layout.ids):
            raise first.error(
                "the point could mark decimals or thousands: write ids as plain digits", AmbiguousFile
            )
        return with_ids("int32" if whole else "float64")
    if whole:
        with suppress(InputError):  # a later id may be a word
            return with_ids("int64")
    return with_ids("string")


def _numbered(table: Table, source: np.ndarray, target: np.ndarray, konect: Declaration | None) -> Numbered:
    """Take the ids as indices, which count from 1 in KONECT's files and otherwise from 0."""
    least = 1 if konect else 0
    declared = konect.shape if konect else None
    indices = []
    for ids, side in zip((source, target), declared or (MAX_SIZE, MAX_SIZE), strict=True):
        most = min(side + least, MAX_SIZE) - 1
        if ids.dtype.kind == "f":
            table.require(ids == np.floor(ids), f"an id is a whole number; {DENSE}")
        if ids.min() < least or ids.max() > most:
            table.require((ids >= least) & (ids <= most), f"an id is a whole number from {least} to {most:,}")
        indices.append((ids - least if least else ids).astype(np.int32, copy=False))
    row, col = indices
    rows, cols = declared or (int(row.max()) + 1, int(col.max()) + 1)
    return (rows, cols), row, col


def _renumbered(table: Table, source: np.ndarray, target: np.ndarray, is_bipartite: bool) -> Numbered:
    """Number the ids in sorted order: each side by itself if the graph is bipartite."""
    ids = np.concatenate([source, target])
    if ids.dtype.kind == "O":
        ids = np.strings.strip(ids.astype("T"), ' "')
        table.require((ids != "").reshape(2, -1).all(axis=0), "an id is missing")
    if is_bipartite:
        row_names, row = np.unique(_as_numbers(ids[: len(source)]), return_inverse=True)
        col_names, col = np.unique(_as_numbers(ids[len(source) :]), return_inverse=True)
        return (len(row_names), len(col_names)), row, col
    names, numbers = np.unique(ids, return_inverse=True)
    return (len(names), len(names)), numbers[: len(source)], numbers[len(source) :]


def _as_numbers(ids: np.ndarray) -> np.ndarray:
    """Return one side's ids as whole numbers if they all are, though the other side's may be words."""
    with suppress(ValueError, OverflowError):
        if ids.dtype.kind == "T":
            whole = np.where(np.strings.endswith(ids, ".0"), np.strings.replace(ids, ".0", "", 1), ids)
            if np.strings.isdecimal(np.strings.lstrip(whole, "+-")).all():
                return whole.astype(np.int64)
    return ids


def _check_declaration(
    konect: Declaration, table: Table, row: np.ndarray, col: np.ndarray, weights: np.ndarray | None
) -> None:
    """Refuse edges that contradict what a KONECT file declares."""
    if konect.weights == "unweighted" and weights is not None:
        table.require(
            weights == 1, f"the file is declared unweighted, but the third field is not 1: {COLUMNS}"
        )
    if konect.kind == "sym" and not konect.allows_repeats:
        is_reversed = np.isin(row.astype(np.int64) << 32 | col, col.astype(np.int64) << 32 | row)
        table.require(
            ~is_reversed | (row == col),
            "this edge is listed in both directions, but a sym file lists it once: declare the file asym",
        )
