"""Lines of numbers, as Matrix Market files and edge lists hold them.

Arrow parses them, as fast as SciPy's reader. SciPy's is not used because it takes the longest number at the
start of a value and skips the rest of the line, so it reads "1,5" as 1 and can lose entries.
"""

from __future__ import annotations

import bisect
import itertools
import json
import re
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from autosparse.concurrency.lazy import cached_property
from autosparse.errors import InputError

_LINE = re.compile(rb"([^\r\n]*)(?:\r\n?|\n|\Z)")
_FORTRAN_EXPONENT = re.compile(rb"[dD](?<=[\d.].)(?=[-+]?\d)")
_MARK = rb"(?!#N/A|#[A-Z/0]+[!?])[#%]"  # of a comment, and not of a spreadsheet's error
_OPEN_QUOTE = re.compile(rb'(?<![^\r\n])[^"\r\n]*+(?:"[^"\r\n]*+"[^"\r\n]*+)*+"')  # at the end of a line
_HIDDEN_NEWLINE = b"\x01"
_HIDE_BREAKS = bytes.maketrans(b"\n\r", _HIDDEN_NEWLINE + b"\x02")
_PIECE = 1 << 20
_RETURN_SECONDS = 5


class Line(NamedTuple):
    """A line of a file, with its number from 1 and its range of bytes."""

    number: int
    text: str
    start: int
    end: int

    def error(self, cause: str, kind: type[InputError] = InputError) -> InputError:
        """Return an error that quotes this line."""
        return kind(f"line {self.number:,}, {self.text[:60]!r}: {cause}")


def in_utf8(content: Any) -> Any:
    """Return the content in UTF-8, without a byte-order mark."""
    encoding = json.detect_encoding(bytes(content[:4]))  # by its byte-order mark
    return content if encoding == "utf-8" else str(content, encoding, "replace").encode()


def lines_of(content: Any) -> Iterator[Line]:
    """Yield the lines that are not blank."""
    for number, match in enumerate(_LINE.finditer(content), start=1):
        if match[1].strip():
            yield Line(number, match[1].decode(errors="replace").rstrip(" "), *match.span())


def uncommented(text: bytes, *, named: bool) -> bytes:
    """Blank out the comments and empty rows in text that starts and ends with a newline.

    Where ids are `named`, one may hold a # or start with it: a comment is then a line that starts with "# ".
    """
    if b"#" in text or b"%" in text:
        mark = rb"[#%]+(?=\s)" if named else _MARK
        text = re.sub(rb'\n[ \t"]*' + mark + rb"[^\n]*", b"\n", text)
        text = text if named else re.sub(rb"[ \t]" + mark + rb'[^\n",;]*(?=\n)', b"", text)
    return re.sub(rb'\n[ \t,;"]+(?=\n)', b"\n", text)


def with_quoted_breaks_hidden(text: bytes, separators: str) -> bytes:
    """Replace each line break inside a quoted field by a control byte, so that a record is one line."""
    if b'"' not in text or not _OPEN_QUOTE.search(text):
        return text
    boundary = re.escape(separators).encode() + rb"\r\n"
    comment = rb"(?<![^\r\n])[#%]+[ \t][^\r\n]*"
    field = rb'(?<![^%s])"(?:[^"]|"")*+"(?![^%s])' % (boundary, boundary)
    return re.sub(comment + b"|" + field, lambda match: match[0].translate(_HIDE_BREAKS), text)


def decimal_mark(content: Any, first: Line, separator: str) -> str:
    """Return the decimal mark from line `first` on. It is a comma only where that can be nothing else."""
    if separator == "," or content.find(b",", first.start) < 0:
        return "."
    if re.compile(rb"\d,(\d{1,2}|\d{4,})(?!\d)|\b0,\d").search(content, first.start):
        return ","
    if re.compile(rb"\d,\d").search(content, first.start):
        raise InputError(
            "its commas could mark decimals or thousands: write decimals with a point, and no thousands"
        )
    return "."


@dataclass(frozen=True)
class Table:
    """The rows of a file from byte `start`, which is on line `first_line`.

    A separator of " " stands for any run of blanks.
    """

    content: Any
    start: int
    first_line: int
    separator: str
    width: int
    dtypes: Mapping[int, str]  # of the columns that are wanted
    decimal: str = "."

    def columns(self, expected: str) -> list[np.ndarray]:
        """Parse the wanted columns. `expected` describes a good line, for the error about a bad one."""
        from pyarrow import ArrowInvalid

        # Among names a comment would pass for a row, and so would the second line of a quoted field.
        if not self._named and self.content.find(b'"', self.start) < 0:
            with suppress(ArrowInvalid):
                return self._parsed(memoryview(self.content)[self.start :], quoted=False)
        if (columns := self._if_valid(self._tidy)) is None:
            raise self._first_bad_line().error(f"expected {expected}")
        return columns

    def line_of(self, entry: int) -> Line:
        """Return the line that holds the row with this number."""
        match = next(itertools.islice(re.finditer(rb"[^\n]+", self._tidy), entry, None))
        return self._line_at(match.start())

    def require(self, valid: np.ndarray, cause: str) -> None:
        """Raise an error that names the line of the first row that is not `valid`."""
        if not valid.all():
            raise self.line_of(int(valid.argmin())).error(cause)

    @property
    def _named(self) -> bool:
        return "string" in self.dtypes.values()

    @cached_property
    def _tidy(self) -> bytes:
        """The text without comments, empty rows and spare blanks, but with every line still in its place."""
        text = b"\n" + bytes(self.content[self.start :]).replace(b"\r\n", b"\n").replace(b"\r", b"\n") + b"\n"
        separators = " \t" if self.separator == " " else self.separator
        text = uncommented(with_quoted_breaks_hidden(text, separators), named=self._named)
        if self.separator == " ":
            text = text.replace(b"\t", b" ")
            while b"  " in text:
                text = text.replace(b"  ", b" ")
            text = text.replace(b"\n ", b"\n").replace(b" \n", b"\n")
        if not self._named:
            text = _FORTRAN_EXPONENT.sub(b"e", text) if b"d" in text or b"D" in text else text
            text = text.replace(f"{self.separator}+".encode(), self.separator.encode())
        return text[1:]

    def _parsed(self, text: Any, *, quoted: bool) -> list[np.ndarray]:
        import pyarrow
        from pyarrow import csv

        names = {str(column): dtype for column, dtype in self.dtypes.items()}
        if not len(text):
            return [np.empty(0, dtype.replace("string", "O")) for dtype in names.values()]
        table = _read_csv(
            text.decode("latin-1").encode() if self._named else text,  # any bytes may name a node
            csv.ReadOptions(column_names=list(map(str, range(self.width)))),
            csv.ParseOptions(delimiter=self.separator, quote_char='"' if quoted else False),
            csv.ConvertOptions(
                column_types=names, include_columns=list(names), null_values=[], decimal_point=self.decimal
            ),
        )

        def to_numpy(column: Any) -> np.ndarray:
            chunks = column.chunks or [pyarrow.array([], column.type)]
            return np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in chunks])

        return [to_numpy(column) for column in table]

    def _if_valid(self, text: bytes) -> list[np.ndarray] | None:
        """Parse the text, or return None if a line of it is bad."""
        from pyarrow import ArrowInvalid

        try:
            columns = self._parsed(text, quoted=True)
        except ArrowInvalid:
            return None
        swallowed = b'"' in text and len(columns[0]) != sum(map(bool, text.split(b"\n")))  # by an open quote
        return None if swallowed else columns

    def _first_bad_line(self) -> Line:
        """Find the first line that does not parse: piece by piece, and then by bisection."""
        text, start = self._tidy, 0
        while (stop := text.find(b"\n", start + _PIECE) + 1) and self._if_valid(text[start:stop]) is not None:
            start = stop
        starts = [start, *(start + m.end() for m in re.finditer(rb"\n", text[start : stop or None]))]
        count = bisect.bisect_left(starts, True, key=lambda end: self._if_valid(text[start:end]) is None)
        return self._line_at(starts[count - 1])

    def _line_at(self, at: int) -> Line:
        text = self._tidy[at : at + 100].partition(b"\n")[0].decode(errors="replace")
        breaks = self._tidy.count(b"\n", 0, at) + self._tidy.count(_HIDDEN_NEWLINE, 0, at)
        return Line(self.first_line + breaks, text, at, at)


def _read_csv(text: Any, *options: Any) -> Any:
    """Parse with Arrow, and wait for its threads to release the text.

    A thread that released it while Python exits would abort the process.
    """
    import pyarrow.csv

    lent, returned = [np.frombuffer(text, np.uint8)], threading.Event()
    weakref.finalize(lent[0], returned.set)
    try:
        return pyarrow.csv.read_csv(pyarrow.BufferReader(pyarrow.py_buffer(lent.pop())), *options)
    finally:
        returned.wait(_RETURN_SECONDS)
