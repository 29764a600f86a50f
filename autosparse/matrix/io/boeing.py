"""Harwell-Boeing and Rutherford-Boeing files. SciPy reads only those that are real and unsymmetric."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from autosparse.errors import InputError
from autosparse.matrix.entries import Entries, from_triangle, in_row_order
from autosparse.matrix.integers import ceil_div
from autosparse.matrix.io.limits import require_room
from autosparse.matrix.io.text import Line, lines_of

SUFFIX = re.compile(r"\.(hb|rb|[rcipq][suhzr][ae])")

_TYPE = re.compile(r"\s*([rcipq])([suhzr])([ae])\s+(\d+)\s+(\d+)\s+(\d+)", re.IGNORECASE)
# A Fortran format, such as (1P,3D24.15).
_FORMAT = re.compile(r"\((?:(-?\d+)P,?)?(\d*)\(?(?:\d+P,?)?(I|ES?|D|F|G)([1-9]\d*)[^)]*\)")
_SYMMETRIES = {"s": "symmetric", "h": "hermitian", "z": "skew-symmetric"}


def read_boeing(content: Any) -> Entries:
    lines = [line for line in lines_of(content) if not line.text.startswith(("%", "#"))]
    at, kind = next(((n, m) for n, line in enumerate(lines[:20]) if (m := _TYPE.match(line.text))), (0, None))
    if kind is None or not 0 < at < len(lines) - 1:
        raise InputError("line 3: expected a type such as RUA with the matrix's size, and then the formats")
    field, symmetry, assembled = map(str.lower, kind.groups()[:3])
    rows, cols, count = map(int, kind.groups()[3:])
    if assembled == "e":
        raise lines[at].error("a matrix of separate elements is not read: assemble it first")
    if symmetry in _SYMMETRIES and rows != cols:
        raise lines[at].error(f"a {_SYMMETRIES[symmetry]} matrix must be square")
    shape = require_room((rows, cols), count)
    has_right_hand_sides = any(word.strip("0") for word in lines[at - 1].text.split()[4:5])
    first_card = at + 3 if has_right_hand_sides else at + 2
    cards = _Cards(lines[at + 1], lines[first_card:], len(content))

    pointers = cards.read(cols + 1, "column pointers", np.int64) - 1
    cards.require(np.diff(pointers, prepend=0) >= 0, "the pointers must not fall")
    if pointers[0] != 0 or pointers[-1] != count:
        raise cards.last.error(f"the pointers must run from 1 to {count + 1:,}")
    row = cards.read(count, "row indices", np.int64) - 1
    cards.require((row >= 0) & (row < rows), f"a row is outside 1 to {rows:,}")
    values = None
    if field == "c":
        values = cards.read(2 * count, "values", np.float64).view(complex)
    elif field in "ri":
        values = cards.read(count, "values", np.int64 if field == "i" else np.float64)
    if cards.rest and not has_right_hand_sides:
        raise cards.rest[0].error(f"line {lines[at].number} promises only {count:,} entries")
    col = np.repeat(np.arange(cols), np.diff(pointers))
    return in_row_order(from_triangle(shape, row, col, values, _SYMMETRIES.get(symmetry, "general")))


class _Cards:
    """A reader of the file's runs of numbers, each of which is in the next of its Fortran formats."""

    def __init__(self, formats: Line, lines: list[Line], size: int) -> None:
        self._header, self._formats = formats, _FORMAT.findall(formats.text.upper().replace(" ", ""))
        self.rest, self.last, self._size = lines, formats, size

    def read(self, count: int, what: str, dtype: type) -> np.ndarray:
        if not count:
            return np.empty(0, dtype)
        if not self._formats:
            raise self._header.error(f"expected a Fortran format for the {what}, such as (16I5)")
        scale, repeat, letter, width = self._formats.pop(0)
        if letter == "F" and int(scale or 0):
            raise self._header.error("a scaled F format is not read")
        self._per_line = max(1, int(repeat or 1))
        length = ceil_div(count, self._per_line)
        self._run, self.rest = self.rest[:length], self.rest[length:]
        self.last = self._run[-1] if self._run else self.last
        if len(self._run) < length:
            raise self.last.error(f"the file is cut off here, in its {what}")
        counts = [self._per_line] * (length - 1) + [count - self._per_line * (length - 1)]
        unended = self.last.start + len(self.last.text) == self._size
        if unended and len(self.last.text) < counts[-1] * int(width):
            raise self.last.error("the file is cut off in this line")
        return np.concatenate(
            [_numbers(*pair, int(width), dtype) for pair in zip(self._run, counts, strict=True)]
        )

    def require(self, valid: np.ndarray, cause: str) -> None:
        """Raise an error that names the line of the first number in the latest run that is not `valid`."""
        if not valid.all():
            raise self._run[int(valid.argmin()) // self._per_line].error(cause)


def _numbers(line: Line, count: int, width: int, dtype: type) -> np.ndarray:
    """Parse one line.

    Fields may touch, but where blanks separate them the width is ignored, as it may be wrong.
    """
    fields = line.text.split()
    if len(fields) != count and not line.text[count * width :].strip():
        fields = [line.text[at : at + width].replace(" ", "") for at in range(0, len(line.text), width)]
    if dtype is np.float64:  # Fortran may write an exponent with D, or with no letter
        fields = [re.sub(r"[dD]|(?<=[\d.])(?=[-+])", "e", field) for field in fields]
    try:
        if len(fields) == count and "_" not in line.text:
            return np.array(fields, dtype)
    except (ValueError, OverflowError):
        pass
    raise line.error(f"expected {count} numbers, each {width} wide")
