"""The arrays of a CSR or CSC matrix, which their users may change between two products.

Products run on the arrays as they are. Once nobody else can reach the arrays, and they have served enough
products, a `SparseTensor` takes over, which may be packed in any format. It serves until one is handed out.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

import numpy as np

from autosparse.api.tensor import SparseTensor
from autosparse.dispatch.determinism import is_deterministic
from autosparse.dtypes import name_of
from autosparse.matrix.integers import ceil_div
from autosparse.matrix.pattern import MAX_SIZE, Pattern
from autosparse.ops.formulas import Shape
from autosparse.scipy.live_pattern import KERNEL_DTYPES, LivePattern

ARRAYS = ("indptr", "indices", "data")

# Multiplications, below which SciPy is as fast: in one product, and in all of a new pattern's so far.
LEAST_WORK, LEAST_TOTAL_WORK = 15_000, 1_000_000
# A snapshot needs so many products in a row with no array handed out, to repay comparing or packing values,
# and so many with a vector in one direction, or fewer with blocks, to repay copying and packing the pattern.
QUIET_CALLS, CALLS_BEFORE_SNAPSHOT = 32, 256
_COLUMNS_IN_A_CALL = 8  # of a block, which cost about as much as one vector


class LiveMatrix:
    """Holds `indptr`, `indices` and `data` for a matrix and its transposes.

    Shapes are those of the CSR matrix that has these arrays, so a CSC matrix is a transposed one.
    """

    def __init__(self, threads: int | None = None, expected_calls: float = 1) -> None:
        self._threads, self._expected_calls = threads, expected_calls
        self._arrays: dict[str, Any] = {}
        self._pattern: LivePattern | None = None
        self._work = 0  # that SciPy has done on these indices
        self._calls = [0, 0]  # on these indices, with the matrix and with its transpose
        self.solves = 0
        self._snapshot: SparseTensor | None = None  # of the arrays at some time
        self._loan = _Loan()

    def hand_out(self, name: str) -> Any:
        """Return one of the arrays to a caller who may keep it and write to it."""
        array = self._arrays[name]
        self._loan = _Loan()  # only now, so that another thread sees either this or the reference
        return array

    def having(self, name: str, array: Any) -> LiveMatrix:
        """Return the matrix with one array replaced. Transposes that share this one keep what they have."""
        if name in self._arrays and self._arrays[name] is array:
            return self
        other = LiveMatrix(self._threads, self._expected_calls)
        other._arrays = {**self._arrays, name: array}
        self._loan = _Loan()  # the other hands out two of these arrays
        if name == "data":
            other._pattern, other._snapshot = self._pattern, self._snapshot
            other._work, other._calls, other.solves = self._work, self._calls, self.solves
        return other

    @property
    def dtype(self) -> np.dtype:
        return self._arrays["data"].dtype

    @property
    def nnz(self) -> int:
        return int(self._arrays["indptr"][-1])

    def multiply(self, shape: Shape, transposed: bool, X: np.ndarray) -> np.ndarray | None:
        """Return the product with an array that fits, or None where SciPy should compute it."""
        width = X.shape[1] if X.ndim == 2 else 1
        work = len(self._arrays["data"]) * width
        if work < LEAST_WORK or not X.size or X.dtype.kind not in "biufc":
            return None
        dtype = np.promote_types(self.dtype, X.dtype)
        if name_of(dtype) not in KERNEL_DTYPES or not self.fits_kernels(shape):
            return None
        if self._pattern is None and self._expected_calls <= 1 and not is_deterministic():
            self._work += work
            if self._work < LEAST_TOTAL_WORK:
                return None
        self._calls[transposed] += ceil_div(width, _COLUMNS_IN_A_CALL)
        if (snapshot := self._current_snapshot(shape, self._calls[transposed])) is not None:
            tensor = snapshot.T if transposed else snapshot
            tensor.structure.dispatcher.earlier_calls = self._calls[transposed]
            return tensor @ X
        return self.pattern(shape).multiply(transposed, map(self._arrays.get, ARRAYS), X, dtype)

    def fits_kernels(self, shape: Shape) -> bool:
        return 0 < len(self._arrays["data"]) <= MAX_SIZE and max(shape) <= MAX_SIZE

    def pattern(self, shape: Shape) -> LivePattern:
        """Return the kernels that run on the arrays. Index arrays are checked when they are first met."""
        if (pattern := self._pattern) is None or pattern.shape != shape:
            indptr, indices = self._arrays["indptr"], self._arrays["indices"]
            pattern = self._pattern = LivePattern(indptr, indices, shape, self._threads, self._expected_calls)
        return pattern

    def snapshot(self, shape: Shape) -> SparseTensor:
        """Return a tensor of the arrays as they are now. It keeps the last one's kernels if it can."""
        if (current := self._loan.snapshot) is not None and current.shape == shape:
            return current
        indptr, indices, data = (self._arrays[name] for name in ARRAYS)
        indices, data = indices[: indptr[-1]], data[: indptr[-1]]
        if (old := self._snapshot) is None or not _has_pattern(old.pattern, indptr, indices, shape):
            new = SparseTensor.from_pattern(Pattern.from_csr(indptr, indices, shape), data)
        elif old.dtype != data.dtype or not np.array_equal(old.values, data):
            new = old.with_values(data)
        else:
            new = old
        self._snapshot = new
        return new

    def _current_snapshot(self, shape: Shape, calls: int) -> SparseTensor | None:
        """Return a snapshot that is known to equal the arrays, if there is one or it is time to take one."""
        loan = self._loan
        loan.calls += 1
        is_logged = self.pattern(shape).may_be_logged
        if is_deterministic() or not (is_logged or calls >= CALLS_BEFORE_SNAPSHOT):
            return None
        if loan.snapshot is not None and loan.snapshot.shape == shape:
            return loan.snapshot
        is_due = loan.calls >= QUIET_CALLS or (is_logged and self._snapshot is None)
        if not is_due or not all(_is_private(self._arrays, name) for name in ARRAYS):
            return None
        loan.snapshot = self.snapshot(shape)
        return loan.snapshot


class _Loan:
    """What has happened since an array was last handed out."""

    calls = 0
    snapshot: SparseTensor | None = None  # taken after all references had come back


def _has_pattern(pattern: Pattern, indptr: np.ndarray, indices: np.ndarray, shape: Shape) -> bool:
    return (
        pattern.size == (*shape, len(indices))
        and np.array_equal(pattern.indptr, indptr)
        and np.array_equal(pattern.indices, pattern.to_sorted_order(indices))
    )


def _is_private(arrays: dict[str, Any], name: str) -> bool:
    """Return whether nothing but this dict can reach an array's memory.

    Every view of NumPy's holds a reference to the array that owns the memory, or to another view of it.
    """
    for references, link in _chain(arrays, name):
        if references != _UNSHARED or weakref.getweakrefcount(link):
            return False
    return type(link) is bytes or (type(link) is np.ndarray and link.flags.owndata)  # pickles have bytes


def _chain(arrays: dict[str, Any], name: str) -> list[tuple[int, Any]]:
    """Return an array and its bases, each with its reference count."""
    chain, link = [], arrays[name]
    while link is not None:
        references = sys.getrefcount(link)
        chain.append((references, link))
        link = link.base if isinstance(link, np.ndarray) else None
    return chain


_UNSHARED = _chain({"data": np.empty(1)}, "data")[0][0]  # which depends on the version of Python
