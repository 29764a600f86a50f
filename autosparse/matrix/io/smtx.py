"""The Deep Learning Matrix Collection's patterns: a line each for the size, the pointers and the columns."""

import re
from typing import Any

import numpy as np

from autosparse.errors import InputError
from autosparse.matrix.entries import Entries, in_row_order
from autosparse.matrix.io.limits import require_room
from autosparse.matrix.io.text import Line, lines_of
from autosparse.matrix.pattern import Pattern

_SIZE = re.compile(r"\s*(\d+)[\s,;]+(\d+)[\s,;]+(\d+)\s*")


def read_smtx(content: Any) -> Entries:
    lines = [line for line in lines_of(content) if not line.text.lstrip().startswith(("#", "%"))]
    while lines and not lines[0].text.lstrip()[:1].isdecimal():  # a title
        del lines[0]
    if not lines or not (size := _SIZE.fullmatch(lines[0].text)):
        raise InputError(f"line {lines[0].number if lines else 1}: expected the rows, columns and entries")
    rows, cols, count = map(int, size.groups())
    shape = require_room((rows, cols), count)
    length = 3 if count else 2  # the line of columns is blank if there are none
    if len(lines) < length:
        raise lines[-1].error("the file is cut off after this line")
    if extra := lines[length:]:
        raise extra[0].error(f"line {lines[0].number} promises only {count:,} entries")
    pointers = _integers(lines[1], rows + 1, "row pointers")
    columns = _integers(lines[2], count, "columns") if count else pointers[:0]
    try:
        return in_row_order(Entries(Pattern.from_csr(pointers, columns, shape), None))
    except InputError as error:
        raise lines[1 if "indptr" in str(error) else 2].error(str(error)) from None


def _integers(line: Line, count: int, what: str) -> np.ndarray:
    words = line.text.split()
    if len(words) != count:
        hint = ": it is cut off" if len(words) < count else ""
        raise line.error(f"expected {count:,} {what}, got {len(words):,}{hint}")
    if wrong := next((n for n, word in enumerate(words, 1) if not word.isdecimal() or len(word) > 10), None):
        raise line.error(f"number {wrong:,} is {words[wrong - 1][:20]!r}, which is not an index")
    return np.array(words, np.int64)
