"""Matrix Market files, of every field and symmetry."""

import itertools
import re
from typing import Any

import numpy as np

from autosparse.concurrency.background import in_background
from autosparse.errors import InputError
from autosparse.matrix.entries import Entries, from_dense, from_triangle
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
        raise banner.error("the file is cut off before its size")
    is_sparse = layout == "coordinate"
    indices = ["int32", "int32"] if is_sparse else []
    shape, count = _size(size, is_sparse, symmetry)

    dtypes = dict(enumerate(indices + _VALUES[field]))
    table = Table(content, size.end, size.number + 1, " ", len(dtypes), dtypes)
    columns = table.columns(_expected_fields(is_sparse, field))
    if (found := len(columns[0])) > count:
        raise table.line_of(count).error(f"line {size.number} promises only {count:,} entries")
    if found < count:
        last = table.line_of(found - 1) if found else size
        raise last.error(f"the file is cut off here, after {found:,} of {count:,} entries")
    numbers = columns[len(indices) :]
    values = np.column_stack(numbers).view(complex)[:, 0] if field == "complex" else next(iter(numbers), None)
    if not is_sparse:
        return _array(shape, values, symmetry)
    for name, index, side in zip(("row", "column"), columns, shape, strict=False):
        index -= 1
        table.require(index.view(np.uint32) < side, f"the {name} is outside 1 to {side:,}")
    return from_triangle(shape, *_summed(columns[0], columns[1], values), symmetry)


def _expected_fields(is_sparse: bool, field: str) -> str:
    """Describe what a line of entries holds, for an error message."""
    parts = ["a row, a column"] if is_sparse else []
    if field == "real":
        parts.append("one real value with a decimal point")
    elif field != "pattern":
        parts.append(f"one {field} value")
    return " and ".join(parts)


def _summed(row: np.ndarray, col: np.ndarray, values: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """Add up the lines for one position, in the place of the first. A sorted file is quick to check."""
    if _ascend(col, row) or _ascend(row, col) or _all_differ(row, col):
        return row, col, values
    _, first, which = np.unique(row.astype(np.int64) << 32 | col, return_index=True, return_inverse=True)
    values = np.ones(len(row), np.float32) if values is None else values
    sums = np.zeros_like(values)
    np.add.at(sums, first[which], values)
    first.sort()
    return row[first], col[first], sums[first]


def _ascend(major: np.ndarray, minor: np.ndarray) -> bool:
    before, after = major[:-1], major[1:]
    return bool((after >= before).all() and ((after > before) | (minor[1:] > minor[:-1])).all())


def _all_differ(row: np.ndarray, col: np.ndarray) -> bool:
    positions = np.column_stack([row, col]).view(np.int64)[:, 0]
    positions.partition(middle := len(positions) // 2)
    lower = in_background(positions[:middle].sort)  # on one thread, sorting adds half to the parsing time
    positions[middle:].sort()
    lower.result()
    return bool((positions[1:] != positions[:-1]).all())


def _kind(banner: Line) -> list[str]:
    """Return the banner's layout, field and symmetry."""
    words = _BANNER.sub("", banner.text).lower().split()
    for word, choices in itertools.zip_longest(words[: len(_WORDS)], _WORDS):
        if word not in choices:
            raise banner.error(f"expected {' or '.join(choices)}, got {word or 'nothing'}")
    if words[1:3] == ["array", "pattern"]:
        raise banner.error("an array cannot be a pattern")
    return words[1:4]


def _size(line: Line, is_sparse: bool, symmetry: str) -> tuple[tuple[int, int], int]:
    """Return the shape, and the number of lines that are to come."""
    words = line.text.partition("%")[0].split()
    if len(words) != (3 if is_sparse else 2) or not all(word.isdecimal() for word in words):
        raise line.error(
            f"expected the numbers of rows{', columns and entries' if is_sparse else ' and columns'}"
        )
    rows, cols, *entries = map(int, words)
    if symmetry != "general" and rows != cols:
        raise line.error(f"a {symmetry} matrix must be square")
    if is_sparse:
        count = entries[0]
    elif symmetry == "general":
        count = rows * cols
    elif symmetry == "skew-symmetric":  # its diagonal is not stored
        count = rows * (rows - 1) // 2
    else:
        count = rows * (rows + 1) // 2
    try:
        return require_room((rows, cols), count), count
    except InputError as error:
        raise line.error(str(error)) from None


def _array(shape: tuple[int, int], values: Any, symmetry: str) -> Entries:
    """Return the nonzero elements of a dense array, which the file stores by columns."""
    if symmetry == "general":
        return from_dense(values.reshape(shape, order="F"))
    col, row = np.triu_indices(shape[0], 1 if symmetry == "skew-symmetric" else 0)
    pattern, values = from_triangle(shape, row, col, values, symmetry)
    return from_dense(pattern.to_scipy(values).toarray())
