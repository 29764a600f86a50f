"""What an edge list's first lines say of it: where the edges start, and which columns hold what."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass

from autosparse.errors import InputError
from autosparse.io.options import Options
from autosparse.io.text import Line, uncommented

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eEdD][-+]?\d+)?|[-+]?(inf|infinity|nan)", re.IGNORECASE)

# What headers call the source, the target and the weight, in small letters and without punctuation.
_ROLES = (
    re.compile(r"(source|src|from|start)(node)?(id)?|(node|id|vertex)1|rows?|[iu]"),
    re.compile(r"(target|dst|dest|destination|to|end)(node)?(id)?|(node|id|vertex)2|col(umn)?s?|[jv]"),
    re.compile(r"(edge)?weights?|val(ues?)?|data|w"),
)
_LEAVES, _ARRIVES = {"source", "src", "from", "origin"}, {"target", "dst", "dest", "destination", "to"}
_NOTHING = ("", "{}")  # the second is NetworkX's edge without attributes
_COLUMNS = "name the source, the target and any weight with columns= (or --columns), by header or from 1"
RENUMBER = "for ids that are names, pass renumber=True (or --renumber)"
_NOT_AN_EDGE = f"expected an edge as two whole numbers; {RENUMBER}"


@dataclass(frozen=True)
class Head:
    separator: str
    has_header: bool
    first: Line  # of the edges
    fields: list[str]  # of that line
    columns: list[int]  # of the source, the target and any weight

    @classmethod
    def of(cls, head: list[Line], options: Options) -> Head:
        lines = _bare(head, named=False)
        if options.renumber and not any(map(_is_edge, lines[:2])):
            lines = _bare(head, named=True)
        if not lines or (
            len(lines) == 1 and not any(map(str.isdecimal, lines[0].text)) and not options.renumber
        ):
            raise InputError("it holds no edges")
        separator, header, first = _layout(lines, options)
        rows = [_fields(line, separator) for line in lines if line.number >= first.number]
        if options.columns:
            columns = _chosen(options.columns, header, first, rows[0])
        else:
            columns = _usual(header, first, _typical(rows))
        if not options.renumber and not all(NUMBER.fullmatch(rows[0][n]) for n in columns[:2]):
            raise first.refusal(_NOT_AN_EDGE)
        return cls(separator, bool(header), first, rows[0], columns)

    @property
    def ids(self) -> list[str]:
        return [self.fields[n] for n in self.columns[:2]]


def _bare(head: list[Line], *, named: bool) -> list[Line]:
    texts = (uncommented(f"\n{line.text}\n".encode(), named=named).decode().strip("\n") for line in head)
    lines = (line._replace(text=text) for line, text in zip(head, texts, strict=True))
    return [line for line in lines if line.text.strip() and not re.fullmatch("sep=.", line.text)]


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
        raise lines[min(1, len(lines) - 1)].refusal(_NOT_AN_EDGE)
    separator = _separator(lines[at])
    width, header = len(_fields(lines[at], separator)), list[str]()
    for line in lines[:at]:
        words = [field for field in _fields(line, separator) if field]
        is_row = len(words) > 1 and len(_fields(line, separator)) == width
        if all(map(NUMBER.fullmatch, words)) or (
            is_row and (header or any(map(NUMBER.fullmatch, words[:2])))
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
    if separator == " ":
        return [field.strip('"') for field in line.text.split()]
    return [field.strip() for field in next(csv.reader([line.text], delimiter=separator))]


def _is_edge(line: Line) -> bool:
    fields = [field for field in _fields(line, _separator(line)) if field]
    return len(fields) >= 2 and all(map(NUMBER.fullmatch, fields[:2]))


def _plain(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).casefold())


def _with_role(names: list[str], role: re.Pattern[str]) -> list[int]:
    return [n for n, name in enumerate(names) if role.fullmatch(_plain(name))]


def _typical(rows: list[list[str]]) -> list[str]:
    """A number from each column that has one, so that a gap in the first edge cannot hide the weights."""
    return [
        next((row[n] for row in rows if n < len(row) and NUMBER.fullmatch(row[n])), field)
        for n, field in enumerate(rows[0])
    ]


def _usual(header: list[str], first: Line, fields: list[str]) -> list[int]:
    """The columns of the source, the target and any weight, where there is no doubt about them."""
    source, target, weight = (_with_role(header[: len(fields)], role) for role in _ROLES)
    filled = [
        n
        for n, field in enumerate(fields)
        if field not in _NOTHING and (not header or any(header[n : n + 1]))
    ]
    if len(source) == len(target) == 1:
        ends = source + target
    else:
        ends = _in_order([n for n in filled if n not in weight][:2], header)
    others = [n for n in filled if n not in ends and (not header or NUMBER.fullmatch(fields[n]))]
    if len(ends) == 2 and len(weight) == 1 and (source or len(others) <= 1):
        return ends + weight
    if len(ends) == 2 and not weight and len(others) <= (not header):
        return ends + others
    what = f"the columns {', '.join(header)}" if header else f"{len(fields)} columns"
    raise first.refusal(f"it is not clear what {what} hold: {_COLUMNS}")


def _in_order(ends: list[int], header: list[str]) -> list[int]:
    """The source first, if a word in either name tells which it is, as in to_user and fromUser."""
    words = [set(map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+", header[n]))) for n in ends if header]
    arrives = [bool(each & _ARRIVES) - bool(each & _LEAVES) for each in words]
    return ends[::-1] if arrives != sorted(arrives) else ends


def _chosen(columns: Sequence[str | int], header: list[str], first: Line, fields: list[str]) -> list[int]:
    places = {_plain(name): n for n, name in enumerate(header[: len(fields)])}
    places |= {str(n + 1): n for n in range(len(fields))}
    chosen = [places[name] for name in map(_plain, columns) if name in places]
    if len(set(chosen)) != len(columns):
        raise first.refusal(f"columns must be different ones among {', '.join(places)}; got {list(columns)}")
    return chosen
