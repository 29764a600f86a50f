"""The layout of an edge list, from its first lines: where the edges start, and what each column holds."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from autosparse.errors import InputError
from autosparse.matrix.io.options import Options
from autosparse.matrix.io.text import Line, uncommented

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eEdD][-+]?\d+)?|[-+]?(inf|infinity|nan)", re.IGNORECASE)

# What headers call the source, the target and the weight, in lower case and without punctuation.
_ROLES = (
    re.compile(r"(source|src|from|start)(node)?(id)?|(node|id|vertex)1|rows?|[iu]"),
    re.compile(r"(target|dst|dest|destination|to|end)(node)?(id)?|(node|id|vertex)2|col(umn)?s?|[jv]"),
    re.compile(r"(edge)?weights?|val(ues?)?|data|w"),
)
_BIPARTITE_ROLES = tuple(
    re.compile(f"{role.pattern}|{more}")
    for role, more in zip(
        _ROLES,
        ("(user|customer)(id)?", "(item|movie|product|book|song)(id)?", "(rating|star|score|count|play)s?"),
        strict=True,
    )
)
_SOURCE_WORDS, _TARGET_WORDS = (
    {"source", "src", "from", "origin"},
    {"target", "dst", "dest", "destination", "to"},
)
_EMPTY_FIELDS = ("", "{}")  # the second is NetworkX's edge without attributes
COLUMNS = "name the source, the target and any weight with columns= (or --columns), by header or from 1"
DENSE = "for a dense matrix, pass dense=True (or --dense)"
HEADER = "pass header=True (or --header) to skip it, or header=False (or --no-header) if it is an edge"
_NOT_AN_EDGE = "expected an edge as two whole numbers"


class AmbiguousFile(InputError):
    """A file can be read in two ways, and the message says how to settle it."""


@dataclass(frozen=True)
class EdgeLayout:
    """The layout of an edge list, as its first lines show it."""

    separator: str
    has_header: bool
    is_first_line: bool  # whether only comments are above the first edge
    first: Line  # the line of the first edge
    fields: list[str]  # the fields of that line
    columns: list[int]  # the positions of the source, the target and any weight

    @classmethod
    def of(cls, head: list[Line], options: Options, *, is_konect: bool) -> EdgeLayout:
        """Infer the layout from a file's first lines, or raise an error that says which option helps."""
        lines = table_lines(head, named=False)
        if options.renumber and not is_konect and not any(map(_is_edge, lines[:2])):
            lines = table_lines(head, named=True)
        if len(lines) <= (1 if options.header else 0):
            raise InputError("it holds no edges")
        header, first = _header_and_first_edge(lines, options)
        separator = separator_of(first)
        edges = [line for line in lines if line.number >= first.number]
        rows = [fields_of(line, separator) for line in edges]
        if not header and options.header is None:
            _refuse_odd_first_row(edges, rows)
        if header and not _fits(header, rows):
            _require_numbered_columns(options, header, first, len(rows[0]))
        if options.columns:
            columns = _chosen_columns(options.columns, header, first, rows[0])
        elif is_konect:
            columns = [n for n, field in enumerate(rows[0][:3]) if field or n < 2]  # a fourth is the time
        else:
            columns = _inferred_columns(header, first, _typical_row(rows), _roles(options))
        if len(columns) < 2 or not (
            options.renumber or all(NUMBER.fullmatch(rows[0][n]) for n in columns[:2])
        ):
            raise first.error(_NOT_AN_EDGE)
        return cls(separator, bool(header), first is lines[0], first, rows[0], columns)

    @property
    def ids(self) -> list[str]:
        return [self.fields[n] for n in self.columns[:2]]


def table_lines(head: list[Line], *, named: bool) -> list[Line]:
    """Return the lines that are neither comments nor empty rows."""
    texts = (uncommented(f"\n{line.text}\n".encode(), named=named).decode().strip("\n") for line in head)
    lines = (line._replace(text=text) for line, text in zip(head, texts, strict=True))
    return [line for line in lines if line.text.strip() and not re.fullmatch("sep=.", line.text)]


def _header_and_first_edge(lines: list[Line], options: Options) -> tuple[list[str], Line]:
    """Find any header's names, and the first edge. Only what cannot be an edge is taken for a title."""
    if options.header is not False and (named := _named_header(lines, options)):
        return named
    if options.renumber and not any(map(_is_edge, lines[:2])):
        at = 1 if options.header else 0
    else:
        at = next((at for at, line in enumerate(lines) if _is_edge(line)), -1)
    if at < 0:
        raise lines[min(1, len(lines) - 1)].error(_NOT_AN_EDGE)
    if options.header is False:
        if at and (options.renumber or _header_above(lines, at)):
            at = 0
        return [], lines[at]
    if not options.header:
        return _header_above(lines, at), lines[at]
    at = max(at, 1)  # a header of numbers looks like an edge
    names = fields_of(lines[at - 1], separator_of(lines[at - 1]))
    return [] if _is_numbers(names) else names, lines[at]


def _named_header(lines: list[Line], options: Options) -> tuple[list[str], Line] | None:
    """Find a line that has the usual names of a source and a target, or the names in `columns`."""
    asked = {_normalized(name) for name in options.columns or () if not str(name).strip().isdecimal()}
    for line, following in itertools.pairwise(lines):
        names = fields_of(line, separator_of(line))
        source, target, weight = (_with_role(names, role) for role in _roles(options))
        is_usual = (source and target) or (
            options.bipartite and weight and (source or target or weight == [2])
        )
        if is_usual or (asked and asked <= set(map(_normalized, names))):
            return names, following
        if _is_edge(line) and not options.renumber:
            break
    return None


def _header_above(lines: list[Line], at: int) -> list[str]:
    """Return the names of a header of unusual words among the lines above the first edge, `lines[at]`."""
    separator = separator_of(lines[at])
    width, header = len(fields_of(lines[at], separator)), list[str]()
    for line in lines[:at]:
        fields = fields_of(line, separator)
        words = [field for field in fields if field]
        is_row = len(words) > 1 and len(fields) == width
        cause = f"this is neither a header nor an edge like line {lines[at].number}"
        if _is_numbers(words):
            raise line.error(f"{cause}: pass header=True (or --header) to skip it", AmbiguousFile)
        if is_row and (header or any(map(NUMBER.fullmatch, words[:2]))):
            raise line.error(cause)
        lacks_row_label = line is lines[at - 1] and len(words) == len(fields) == width - 1 > 1
        if is_row or (lacks_row_label and not header):
            header = fields
    return header


def _refuse_odd_first_row(lines: list[Line], rows: list[list[str]]) -> None:
    """Refuse a first row that is pandas' header over an index, or whole numbers of another width."""
    if len(rows[0]) > 2 and rows[0] == ["", *map(str, range(len(rows[0]) - 1))]:
        raise lines[0].error(f"this could be a header or an edge: {HEADER}", AmbiguousFile)
    widths = {len(row) for row in rows[1:]}
    if len(widths) == 1 and widths.isdisjoint({1, len(rows[0])}) and all(map(str.isdecimal, rows[0])):
        raise lines[1].error(
            f"expected {len(rows[0])} fields, as in line {lines[0].number}. If that line holds the file's "
            "sizes, pass header=True (or --header) to skip it",
            AmbiguousFile,
        )


def _fits(header: list[str], rows: list[list[str]]) -> bool:
    """Return whether the header has a name for each field of the first row, and a field for each name."""
    width = len(rows[0])
    unnamed = (field for row in rows for field in row[len(header) : width])
    return not any(header[width:]) and all(field in _EMPTY_FIELDS for field in unnamed)


def _require_numbered_columns(options: Options, header: list[str], first: Line, width: int) -> None:
    """Refuse names that cannot be matched to columns. R, for one, leaves its row labels without a name."""
    if not options.columns or not all(str(column).strip().isdecimal() for column in options.columns):
        raise first.error(
            f"this row has {width} fields, but the header has {len(header)}: give the source, the target and "
            "any weight by number with columns= (or --columns), such as 2,3,4 after a column of row labels",
            AmbiguousFile,
        )


def _is_numbers(fields: list[str]) -> bool:
    return all(map(NUMBER.fullmatch, fields))


def separator_of(line: Line) -> str:
    """Return the separator that a line uses, where " " stands for any run of blanks."""
    bare = re.sub(r'"[^"]*"', "x", line.text).strip()
    if re.match(r"[\d.]+ +[\d.]", bare):
        return " "
    return next((mark for mark in "\t;,|" if mark in bare), " ")


def fields_of(line: Line, separator: str) -> list[str]:
    if separator == " ":
        return next(csv.reader([" ".join(line.text.split())], delimiter=" "))
    return [field.strip() for field in next(csv.reader([line.text], delimiter=separator))]


def _is_edge(line: Line) -> bool:
    fields = [field for field in fields_of(line, separator_of(line)) if field]
    return len(fields) >= 2 and all(map(NUMBER.fullmatch, fields[:2]))


def _normalized(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).casefold())


def _roles(options: Options) -> Sequence[re.Pattern[str]]:
    return _BIPARTITE_ROLES if options.bipartite else _ROLES


def _with_role(names: list[str], role: re.Pattern[str]) -> list[int]:
    return [n for n, name in enumerate(names) if role.fullmatch(_normalized(name))]


def _typical_row(rows: list[list[str]]) -> list[str]:
    """Return a number from each column that has one, so a gap in the first edge cannot hide the weights."""
    return [
        next((row[n] for row in rows if n < len(row) and NUMBER.fullmatch(row[n])), field)
        for n, field in enumerate(rows[0])
    ]


def _inferred_columns(
    header: list[str], first: Line, fields: list[str], roles: Sequence[re.Pattern[str]]
) -> list[int]:
    """Return the columns of the source, the target and any weight, or raise an error if they are unclear."""
    source, target, weight = (_with_role(header[: len(fields)], role) for role in roles)
    filled = [
        n
        for n, field in enumerate(fields)
        if field not in _EMPTY_FIELDS and (not header or any(header[n : n + 1]))
    ]
    if len(source) == len(target) == 1:
        ends = source + target
    else:
        ends = _in_order([n for n in filled if n not in weight][:2], header)
    others = [n for n in filled if n not in ends and (not header or NUMBER.fullmatch(fields[n]))]
    if len(ends) == 2 and len(weight) == 1 and (source or len(others) <= 1):
        return ends + weight
    max_others = 0 if header else 1  # without a header, a third column is the weight
    if len(ends) == 2 and not weight and len(others) <= max_others:
        return ends + others
    if header:
        cause = f"it is not clear what the columns {', '.join(header)} hold: {COLUMNS}"
    else:
        cause = f"it is not clear what {len(fields)} columns hold: {COLUMNS}"
    if len(fields) < 2:
        raise first.error(_NOT_AN_EDGE)
    could_be_dense = not header and _is_numbers(fields)
    raise first.error(f"{cause}; {DENSE}" if could_be_dense else cause, AmbiguousFile)


def _in_order(ends: list[int], header: list[str]) -> list[int]:
    """Put the source first, if a word in either name tells which it is, as in to_user and fromUser."""
    words = [set(map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+", header[n]))) for n in ends if header]
    arrives = [bool(each & _TARGET_WORDS) - bool(each & _SOURCE_WORDS) for each in words]
    return ends[::-1] if arrives != sorted(arrives) else ends


def _chosen_columns(
    columns: Sequence[str | int], header: list[str], first: Line, fields: list[str]
) -> list[int]:
    """Return the positions of the columns that the user chose, by name or by number from 1."""
    places = {_normalized(name): n for n, name in enumerate(header[: len(fields)]) if not name.isdecimal()}
    places |= {str(n + 1): n for n in range(len(fields))}
    chosen = [places[name] for name in map(_normalized, columns) if name in places]
    if len(set(chosen)) != len(columns):
        raise first.error(f"columns must be different ones among {', '.join(places)}; got {list(columns)}")
    return chosen
