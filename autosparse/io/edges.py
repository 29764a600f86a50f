"""Edge lists: SNAP's text, CSV and TSV. An edge from i to j is the entry in row i and column j."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from autosparse.errors import InputError
from autosparse.io.entries import Entries, from_triangle
from autosparse.io.limits import require_room
from autosparse.io.options import Options
from autosparse.io.text import Line, Table, lines_of
from autosparse.pattern import MAX_SIZE

# What headers call the source, the target and the weight, in small letters and without punctuation.
_ROLES = (
    re.compile(r"(source|src|from|start)(node)?(id)?|(node|id|vertex)1|rows?|[iu]"),
    re.compile(r"(target|dst|dest|destination|to|end)(node)?(id)?|(node|id|vertex)2|col(umn)?s?|[jv]"),
    re.compile(r"(edge)?weights?|val(ues?)?|data|w"),
)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eEdD][-+]?\d+)?|[-+]?(inf|infinity|nan)", re.IGNORECASE)
_SNAP_COUNT = re.compile(r"#\s*Nodes:\s*\d+\s+Edges:\s*(\d+)", re.IGNORECASE)
_HEAD_LINES = 200  # in which the first edge must come
_COLUMNS = "name the source, the target and any weight with columns= (or --columns), by header or from 1"
_RENUMBER = "for ids that are names, pass renumber=True (or --renumber)"
_IDS = f"an id is a whole number from 0 to {MAX_SIZE - 1:,}, unless renumber=True (or --renumber) is given"


def read_edges(content: Any, options: Options) -> Entries:
    head = list(itertools.islice(lines_of(content), _HEAD_LINES))
    lines = [line for line in head if not re.match(r'[\s"]*[#%]|[\s,;"]*$|sep=.$', line.text)]
    if not lines or (len(lines) == 1 and not any(map(str.isdecimal, lines[0].text)) and not options.renumber):
        raise InputError("it holds no edges")
    separator, header, first = _layout(lines, options)
    fields = _fields(first, separator)
    if options.columns:
        chosen = _chosen(options.columns, header, first, fields)
    else:
        rows = [_fields(line, separator) for line in lines if line.number >= first.number]
        chosen = _usual(header, first, _typical(rows))
    if not options.renumber and not all(_NUMBER.fullmatch(fields[n]) for n in chosen[:2]):
        raise first.refusal(f"expected an edge as two whole numbers; {_RENUMBER}")
    whole = all(fields[n].lstrip("+-").isdecimal() for n in chosen[:2])
    ids = ("int64" if whole else "string") if options.renumber else ("int32" if whole else "float64")
    dtypes = dict(zip(chosen, (ids, ids, "float64"), strict=False))
    decimal = _decimal_mark(content, first, separator) if len(chosen) == 3 else "."
    table = Table(content, first.start, first.number, separator, len(fields), dtypes, decimal)
    expected = f"{len(fields)} fields" + ", with a number as the weight" * (len(chosen) == 3)
    source, target, *weights = table.columns(expected if options.renumber else f"{expected}; {_IDS}")
    for line in head:
        if (claim := _SNAP_COUNT.match(line.text)) and len(source) < int(claim[1]):
            raise table.line_of(len(source) - 1).refusal(
                f"the file is cut off here, after {len(source):,} of line {line.number}'s {claim[1]} edges"
            )
    nodes, source, target = (_renumbered if options.renumber else _numbered)(table, source, target)
    try:
        shape = require_room((nodes, nodes), len(source))
    except InputError as error:
        raise InputError(f"{error}: {_RENUMBER}") from None
    return from_triangle(shape, source, target, next(iter(weights), None), "general")


def _layout(lines: list[Line], options: Options) -> tuple[str, list[str], Line]:
    """The separator, any header, and the first edge. Only what cannot be an edge is taken for a title."""
    for at, line in enumerate(lines[:-1]):
        names = _fields(line, separator := _separator(line))
        asked = {_plain(name) for name in options.columns or () if not str(name).strip().isdecimal()}
        named = asked and asked <= set(map(_plain, names))
        if named or all(_with_role(names, role) for role in _ROLES[:2]):
            return _separator(lines[at + 1]), names, lines[at + 1]
        if _is_edge(line) and not options.renumber:
            break
    if options.renumber and not any(map(_is_edge, lines[:2])):
        return _separator(lines[0]), [], lines[0]
    at = next((at for at, line in enumerate(lines) if _is_edge(line)), -1)
    if at < 0:
        raise lines[min(1, len(lines) - 1)].refusal(f"expected an edge as two whole numbers; {_RENUMBER}")
    separator = _separator(lines[at])
    width, header = len(_fields(lines[at], separator)), list[str]()
    for line in lines[:at]:
        words = [field for field in _fields(line, separator) if field]
        is_row = len(words) > 1 and len(_fields(line, separator)) == width
        if all(map(_NUMBER.fullmatch, words)) or (
            is_row and (header or any(map(_NUMBER.fullmatch, words[:2])))
        ):
            raise line.refusal(f"this is neither a header nor an edge like line {lines[at].number}")
        header = _fields(line, separator) if is_row else header
    return separator, header, lines[at]


def _separator(line: Line) -> str:
    bare = re.sub(r'"[^"]*"', "x", line.text).strip()
    if re.match(r"[\d.]+ +[\d.]", bare):
        return " "
    return next((mark for mark in "\t;,|" if mark in bare), " ")


def _fields(line: Line, separator: str) -> list[str]:
    text = re.sub(r'[ \t][#%][^",;]*$', "", line.text)
    if separator == " ":
        return [field.strip('"') for field in text.split()]
    return [field.strip() for field in next(csv.reader([text], delimiter=separator))]


def _is_edge(line: Line) -> bool:
    fields = [field for field in _fields(line, _separator(line)) if field]
    return len(fields) >= 2 and all(map(_NUMBER.fullmatch, fields[:2]))


def _plain(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).casefold())


def _with_role(names: list[str], role: re.Pattern[str]) -> list[int]:
    return [n for n, name in enumerate(names) if role.fullmatch(_plain(name))]


def _typical(rows: list[list[str]]) -> list[str]:
    """A number from each column that has one, so that a gap in the first edge cannot hide the weights."""
    return [
        next((row[n] for row in rows if n < len(row) and _NUMBER.fullmatch(row[n])), field)
        for n, field in enumerate(rows[0])
    ]


def _usual(header: list[str], first: Line, fields: list[str]) -> list[int]:
    """The columns of the source, the target and any weight, where there is no doubt about them."""
    source, target, weight = (_with_role(header[: len(fields)], role) for role in _ROLES)
    filled = [n for n, field in enumerate(fields) if field and (not header or any(header[n : n + 1]))]
    ends = source + target if len(source) == len(target) == 1 else [n for n in filled if n not in weight][:2]
    others = [n for n in filled if n not in ends and _NUMBER.fullmatch(fields[n])]
    if len(ends) == 2 and len(weight) == 1 and (source or len(others) <= 1):
        return ends + weight
    if len(ends) == 2 and not weight and len(others) <= (not header):
        return ends + others
    what = f"the columns {', '.join(header)}" if header else f"{len(fields)} columns"
    raise first.refusal(f"it is not clear what {what} hold: {_COLUMNS}")


def _chosen(columns: Sequence[str | int], header: list[str], first: Line, fields: list[str]) -> list[int]:
    places = {_plain(name): n for n, name in enumerate(header[: len(fields)])}
    places |= {str(n + 1): n for n in range(len(fields))}
    chosen = [places[name] for name in map(_plain, columns) if name in places]
    if len(set(chosen)) != len(columns):
        raise first.refusal(f"columns must be different ones among {', '.join(places)}; got {list(columns)}")
    return chosen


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
