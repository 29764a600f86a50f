"""Ways to store a matrix's values in fewer bytes, without loss.

| Coding | Holds | Codes | Table |
|---|---|---|---|
| `equal` | One value throughout | None | The value |
| `int8`, `int16` | Whole multiples of one number | The multiples | That number |
| `table` | At most 15 values besides zero | Places in the table | Zero, and the values |
| `bfloat16`, `float32` | Values that a narrower type has | That type's bits | Nothing |

A code of zero is always the value zero, which is what padding needs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

TABLE_SIZE = 16

_BATCH = 1 << 16  # values that are checked at a time, so that a coding which fails does so early
_SAMPLED = 4096  # values, from which a scale is guessed


@dataclass(frozen=True)
class Coded:
    """Values as a code for each, and a table of at most `TABLE_SIZE` numbers."""

    codes: np.ndarray | None
    table: np.ndarray


@dataclass(frozen=True)
class Coding:
    """`encode` takes float32 or float64 values, and returns None unless it reproduces every one exactly."""

    dtype: str | None  # of the codes
    encode: Callable[[np.ndarray], Coded | None]


def narrowest_coding(values: np.ndarray) -> str | None:
    """Return the name of the first coding that holds these values, if any does.

    >>> [narrowest_coding(np.array(each)) for each in ([0.1, 0.1], [-0.25, 1.5], [0.1, 0.7, 0.35])]
    ['equal', 'int8', 'table']
    """
    return next((name for name, coding in CODINGS.items() if len(values) and coding.encode(values)), None)


def _batches(values: np.ndarray) -> Iterator[slice]:
    return (slice(start, start + _BATCH) for start in range(0, len(values), _BATCH))


def _equal(values: np.ndarray) -> Coded | None:
    if all((values[batch] == values[0]).all() for batch in _batches(values)):
        return Coded(None, values[:1])
    return None


def _multiples(dtype: str, values: np.ndarray) -> Coded | None:
    sample = abs(values[:: 1 + len(values) // _SAMPLED])
    least = sample[(sample > 0) & np.isfinite(sample)].min(initial=np.finfo(values.dtype).max)
    for scale in map(values.dtype.type, dict.fromkeys((1, least, least / 2))):
        codes = _checked(
            values, dtype, partial(_in_units, scale), partial(np.multiply, scale, dtype=scale.dtype)
        )
        if codes is not None:
            return Coded(codes, np.array([scale]))
    return None


def _in_units(scale: np.floating, values: np.ndarray) -> np.ndarray:
    return values if scale == 1 else np.rint(values / scale)


def _table(values: np.ndarray) -> Coded | None:
    table, codes = np.zeros(1, values.dtype), np.zeros(len(values), np.uint8)
    for batch in _batches(values):
        part = values[batch]
        table = np.append(table, np.unique(part[~np.isin(part, table)]))
        if len(table) > TABLE_SIZE or np.isnan(table).any():
            return None
        for code in range(1, len(table)):
            codes[batch] += (part == table[code]) * np.uint8(code)
    return Coded(codes, table)


def _bfloat16(values: np.ndarray) -> Coded | None:
    codes = _checked(
        values,
        "uint16",
        lambda part: part.astype(np.float32).view(np.uint32) >> 16,
        lambda bits: (bits.astype(np.uint32) << 16).view(np.float32),
    )
    return None if codes is None else Coded(codes, values[:0])


def _float32(values: np.ndarray) -> Coded | None:
    codes = _checked(values, "float32", np.asarray, np.asarray) if values.itemsize > 4 else None
    return None if codes is None else Coded(codes, values[:0])


def _checked(
    values: np.ndarray, dtype: str, encode: Callable[..., np.ndarray], decode: Callable[..., np.ndarray]
) -> np.ndarray | None:
    """Return the values' codes, or None if any decodes to another value."""
    codes = np.empty(len(values), dtype)
    with np.errstate(all="ignore"):
        for batch in _batches(values):
            codes[batch] = encode(values[batch])
            if not (decode(codes[batch]) == values[batch]).all():
                return None
    return codes


CODINGS = {
    "equal": Coding(None, _equal),
    "int8": Coding("int8", partial(_multiples, "int8")),
    "table": Coding("uint8", _table),
    "int16": Coding("int16", partial(_multiples, "int16")),
    "bfloat16": Coding("bfloat16", _bfloat16),
    "float32": Coding("float32", _float32),
}
