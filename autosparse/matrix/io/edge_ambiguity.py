"""Refusing a table that parses as an edge list, but could equally be something else."""

import numpy as np

from autosparse.matrix.io.edge_layout import COLUMNS, DENSE, HEADER, NUMBER, AmbiguousFile, EdgeLayout
from autosparse.matrix.io.options import Options

_UNDER_A_TITLE = "make it a comment, or pass header=False (or --no-header) if it is an edge"


def refuse_if_ambiguous(layout: EdgeLayout, columns: list[np.ndarray], options: Options) -> None:
    """Raise `AmbiguousFile` unless a header or an option says what the parsed `columns` are."""
    if layout.has_header:
        return
    source, target = columns[:2]
    if not options.columns and not options.renumber and _could_be_dense(columns):
        raise layout.first.error(
            f"the rows could be edges or a dense matrix. For edges, {COLUMNS}; {DENSE}", AmbiguousFile
        )
    if options.header is not None or len(source) < 2:
        return
    remedy = HEADER if layout.is_first_line else _UNDER_A_TITLE
    if _could_be_sizes(layout.fields, source[1:], target[1:]):
        raise layout.first.error(f"this could be the file's sizes or an edge: {remedy}", AmbiguousFile)
    if _could_be_header(layout, source, target):
        raise layout.first.error(f"this could be a header or an edge: {remedy}", AmbiguousFile)


def _could_be_dense(columns: list[np.ndarray]) -> bool:
    """Return whether the table is all zeros and ones, or square and symmetric or with a zero weight."""
    rows, width = len(columns[0]), len(columns)
    if rows < width:
        return False
    is_binary = all(column.max() <= 1 and np.isin(column, (0, 1)).all() for column in columns)
    if rows > width:
        return is_binary and width == 3
    table = np.column_stack(columns)
    if width == 2:
        return is_binary and table.tolist() != [[0, 1], [1, 0]]  # which is the same matrix either way
    return is_binary or np.array_equal(table, table.T) or not table[:, 2].all()


def _could_be_sizes(fields: list[str], source: np.ndarray, target: np.ndarray) -> bool:
    """Return whether `fields` count the nodes and the edges that follow, or give their matrix's shape."""
    if not all(field.isdecimal() for field in fields if field):
        return False
    sizes, edges = [int(field) for field in fields if field], len(source)
    if len(sizes) < 2:
        return False
    first, second = sizes[:2]
    if sizes[2:] == [edges] and _could_count(first, source) and _could_count(second, target):
        return True
    is_listed_both_ways = 2 * second == edges and np.array_equal(np.sort(source), np.sort(target))
    if (second == edges or is_listed_both_ways) and _could_count(first, source, target):
        return True
    if first == edges > 1 and _could_count(second, source, target):
        return True
    if len(sizes) > 2 or edges < 2 or source.dtype.kind == "O":
        return False
    rows, cols = source.max() + 1, target.max() + 1
    return (first, second) in ((rows, cols), (max(rows, cols), max(rows, cols)))


def _could_count(nodes: int, *columns: np.ndarray) -> bool:
    """Return whether a graph of this many nodes could have these ids: from 0, from 1, or as names."""
    ids = np.unique(np.concatenate(columns))
    return nodes == len(ids) or (ids.dtype.kind != "O" and nodes >= ids[-1] + (ids[0] == 0))


def _could_be_header(layout: EdgeLayout, source: np.ndarray, target: np.ndarray) -> bool:
    """Return whether the first row could be names, or the column numbers that pandas writes."""
    is_numbering = layout.fields == [str(n) for n in range(len(layout.fields))]
    if is_numbering and len(layout.fields) > 2:
        return True
    is_words = len(layout.columns) == 2 and not any(map(NUMBER.fullmatch, layout.ids))
    if not is_words and not (is_numbering and layout.separator == ","):
        return False
    # Many edge lists start with 0,1 or with two names, so these count only if they do not fit the rest.
    ends = [source[0], target[0]]
    is_isolated = not (np.isin(source[1:], ends).any() or np.isin(target[1:], ends).any())
    is_repeated = ((source[1:] == ends[0]) & (target[1:] == ends[1])).any()
    return bool(is_isolated or (is_numbering and is_repeated))
