"""Matrix Market files.

SciPy parses them, but it takes the longest number at the start of a value and skips the rest of the
line, so "1,5" would become 1. The entries' text is therefore checked first.
"""

import bz2
import gzip
import io
import re
from pathlib import Path
from typing import Any

import numpy as np

from autosparse.errors import InputError
from autosparse.io.entries import Entries, from_dense, from_scipy
from autosparse.pattern import checked_shape

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}
_HEADER = re.compile(rb"[^\n]*\n(?:[ \t\r]*(?:%[^\n]*)?\n)*+[^\n]*\n")  # the banner, comments and the size
_INTEGER_TEXT = b"0123456789+- \t\r\n"
_REAL_TEXT = _INTEGER_TEXT + b".eEdDinftyaINFTYA"
_NUMBERS_IN_A_VALUE = {"pattern": 0, "complex": 2}


def read_matrix_market(path: Path) -> Entries:
    from scipy.io import mminfo, mmread

    with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
        text = file.read() + b"\n"  # SciPy crashes on some last lines that have no end
    rows, cols, _, layout, field, symmetry = mminfo(io.BytesIO(text))
    shape = checked_shape((rows, cols))
    if symmetry != "general" and rows != cols:  # SciPy crashes on this, and on the next
        raise InputError(f"a {symmetry} matrix must be square, but the header says {rows}x{cols}")
    if layout == "array" and 0 in shape:
        return from_dense(np.zeros(shape))
    start = header.end() if (header := _HEADER.match(text)) else len(text)
    _check_entries(text, start, layout, field)
    if text.find(b"D", start) >= 0 or text.find(b"d", start) >= 0:  # Fortran's exponent
        text = text[:start] + text[start:].translate(bytes.maketrans(b"Dd", b"ee"))
    matrix = mmread(io.BytesIO(text), spmatrix=False)
    entries = from_dense(matrix) if isinstance(matrix, np.ndarray) else from_scipy(matrix)
    return Entries(entries.pattern, None) if field == "pattern" and (entries.values == 1).all() else entries


def _check_entries(text: bytes, start: int, layout: str, field: str) -> None:
    """Every line must hold only numbers, and the first one as many as the header says."""

    def refuse(at: int, cause: str) -> InputError:
        line = text[text.rfind(b"\n", 0, at) + 1 : text.find(b"\n", at)].strip()
        number = text.count(b"\n", 0, at) + 1
        return InputError(f"line {number}, {line[:60].decode(errors='replace')!r}: {cause}")

    allowed = _INTEGER_TEXT if "integer" in field or field == "pattern" else _REAL_TEXT
    if stray := text[start:].translate(None, allowed)[:1]:
        hint = "; write decimals with a point" if stray == b"," else ""
        raise refuse(text.index(stray, start), f"not a valid {field} entry{hint}")
    if first := re.compile(rb"\S[^\n]*").search(text, start):
        indices, words = 2 * (layout == "coordinate"), first.group().split()
        values = _NUMBERS_IN_A_VALUE.get(field, 1)
        if len(words) != indices + values or not all(word.isdigit() for word in words[:indices]):
            raise refuse(
                first.start(), f"the header promises {indices} integer indices and {values} value(s)"
            )
