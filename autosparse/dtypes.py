"""The element types: what operands promote to, and what a kernel computes in."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from autosparse.errors import InputTypeError

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
COMPLEX = ("complex64", "complex128")


def numpy_dtype(dtype: DTypeLike) -> np.dtype:
    """Return the NumPy dtype for one that NumPy or torch names."""
    if isinstance(dtype, np.dtype):
        return dtype
    name = str(dtype).removeprefix("torch.")
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401 (registers the name with NumPy)
    try:
        return np.dtype(name if "torch" in str(dtype) else dtype)
    except (TypeError, ValueError, SyntaxError):
        raise InputTypeError(f"unknown dtype {dtype!r}") from None


@functools.cache
def name_of(dtype: np.dtype) -> str:
    """Return a dtype's name from a cache, since NumPy takes microseconds to compute it."""
    return dtype.name


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "biu"


def is_number(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or name_of(dtype) == "bfloat16"


def promote(dtypes: Iterable[np.dtype]) -> np.dtype:
    """Return the common dtype as NumPy and SciPy do, with bfloat16 ranked beside float16.

    >>> promote(map(numpy_dtype, ["bfloat16", "bool"])), promote(map(numpy_dtype, HALVES))
    (dtype(bfloat16), dtype('float32'))
    """
    names = set(map(name_of, dtypes))
    if len(names) == 1:
        return np.dtype(names.pop())
    result = np.result_type(*("float16" if name == "bfloat16" else name for name in names))
    if result == np.float16 and "bfloat16" in names:
        return numpy_dtype("float32" if "float16" in names else "bfloat16")
    return result


class Precision(NamedTuple):
    """The dtypes in which a kernel reads the values and the operands, sums, and writes its result."""

    values: np.dtype
    operands: np.dtype
    accumulator: np.dtype  # always real: a complex number takes two elements
    result: np.dtype

    @staticmethod
    @functools.cache
    def of(dtype: np.dtype) -> "Precision":
        """Return the usual precision for arrays of one dtype. Half precision is summed in float32."""
        accumulator = np.dtype(np.float32) if dtype.name in HALVES else np.empty(0, dtype).real.dtype
        return Precision(dtype, dtype, accumulator, dtype)
