"""Matrix Market files, of every field and symmetry."""

import itertools
import re
from typing import Any

import numpy as np

from autosparse.errors import InputError
from autosparse.hardware.background import in_background
from autosparse.matrix.io.entries import Entries, from_dense, from_triangle
from autosparse.matrix.io.limits import require_room
from autosparse.matrix.io.text import Line, Table, lines_of

_BANNER = re.compile(r"\s*%%?\s*matrixmarket\b", re.IGNORECASE)
_TITLE_LINES = 20  # that may stand above the banner
_VALUES = {
    "real": ["float64"],
    "double": ["float64"],
    "complex": ["float64", "float64"],
    "integer": ["int64"],
    "unsigned-integer": ["uint64"],
    "pattern": [],
}
_WORDS = (
    ("matrix",),
    ("coordinate", "array"),
    _VALUES,
    ("general", "symmetric", "skew-symmetric", "hermitian"),
)


def has_banner(content: Any) -> bool:
    return any(_BANNER.match(line.text) for line in itertools.islice(lines_of(content), _TITLE_LINES))


def read_matrix_market(content: Any) -> Entries:
    if not has_banner(content):
        raise InputError("line 1: expected a banner that starts with %%MatrixMarket")
    lines = lines_of(content)
    banner = next(line for line in lines if _BANNER.match(line.text))
    layout, field, symmetry = _kind(banner)
    size = next((line for line in lines if not line.text.lstrip().startswith(("%", "#"))), None)
    if size is None:
        raise banner.refusal("the file is cut off before its size")
    indices = ["int32", "int32"] * (layout == "coordinate")
    shape, count = _size(size, bool(indices), symmetry)

    dtypes = dict(enumerate(indices + _VALUES[field]))
    table = Table(content, size.end, size.number + 1, " ", len(dtypes), dtypes)
    value = f"one {field} value" + " with a decimal point" * (field == "real")
    columns = table.columns(
        " and ".join(["a row, a column"] * bool(indices) + [value] * (field != "pattern"))
    )
    if (found := len(columns[0])) > count:
        raise table.line_of(count).refusal(f"line {size.number} promises only {count:,} entries")
    if found < count:
        last = table.line_of(found - 1) if found else size
        raise last.refusal(f"the file is cut off here, after {found:,} of {count:,} entries")
    numbers = columns[len(indices) :]
    values = np.column_stack(numbers).view(complex)[:, 0] if field == "complex" else next(iter(numbers), None)
    if not indices:
        return _array(shape, values, symmetry)
    for name, index, side in zip(("row", "column"), columns, shape, strict=False):
        index -= 1
        table.require(index.view(np.uint32) < side, f"the {name} is outside 1 to {side:,}")
    return from_triangle(shape, *_summed(columns[0], columns[1], values), symmetry)


def _summed(row: np.ndarray, col: np.ndarray, values: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """Lines for one position add up, in the place of the first. A sorted file soon shows it has none."""
    if _ascend(col, row) or _ascend(row, col) or _all_differ(row, col):
        return row, col, values
    _, first, which = np.unique(row.astype(np.int64) << 32 | col, return_index=True, return_inverse=True)
    values = np.ones(len(row), np.float32) if values is None else values
    np.add.at(sums := np.zeros_like(values), first[which], values)
    first.sort()
    return row[first], col[first], sums[first]


def _ascend(major: np.ndarray, minor: np.ndarray) -> bool:
    before, after = major[:-1], major[1:]
    return bool((after >= before).all() and ((after > before) | (minor[1:] > minor[:-1])).all())


def _all_differ(row: np.ndarray, col: np.ndarray) -> bool:
    positions = np.column_stack([row, col]).view(np.int64)[:, 0]
    positions.partition(middle := len(positions) // 2)
    lower = in_background(positions[:middle].sort)  # or sorting takes half as long as parsing did
    positions[middle:].sort()
    lower.result()
    return bool((positions[1:] != positions[:-1]).all())


def _kind(banner: Line) -> list[str]:
    words = _BANNER.sub("", banner.text).lower().split()
    for word, choices in itertools.zip_longest(words[: len(_WORDS)], _WORDS):
        if word not in choices:
            raise banner.refusal(f"expected {' or '.join(choices)}, got {word or 'nothing'}")
    if words[1:3] == ["array", "pattern"]:
        raise banner.refusal("an array cannot be a pattern")
    return words[1:4]


def _size(line: Line, is_sparse: bool, symmetry: str) -> tuple[tuple[int, int], int]:
    """The shape, and the lines that are to come."""
    words = line.text.partition("%")[0].split()
    if len(words) != 2 + is_sparse or not all(word.isdecimal() for word in words):
        raise line.refusal(
            f"expected the numbers of rows{', columns and entries' if is_sparse else ' and columns'}"
        )
    rows, cols, *entries = map(int, words)
    if symmetry != "general" and rows != cols:
        raise line.refusal(f"a {symmetry} matrix must be square")
    triangle = rows * (rows - 1) // 2 + rows * (symmetry != "skew-symmetric")
    count = entries[0] if is_sparse else rows * cols if symmetry == "general" else triangle
    try:
        return require_room((rows, cols), count), count
    except InputError as error:
        raise line.refusal(str(error)) from None


def _array(shape: tuple[int, int], values: Any, symmetry: str) -> Entries:
    """It is stored by columns."""
    if symmetry == "general":
        return from_dense(values.reshape(shape, order="F"))
    col, row = np.triu_indices(shape[0], symmetry == "skew-symmetric")
    pattern, values = from_triangle(shape, row, col, values, symmetry)
    return from_dense(pattern.to_scipy(values).toarray())
