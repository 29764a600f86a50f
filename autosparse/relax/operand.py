"""A sparse matrix in a Relax function."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from autosparse.api.tensor import SparseTensor, as_tensor
from autosparse.backends.cpu.building import PORTABLE
from autosparse.dtypes import name_of
from autosparse.errors import InputError, InputTypeError
from autosparse.matrix.pattern import MAX_SIZE, checked_shape
from autosparse.ops.structural import PassBuilder
from autosparse.relax.linking import constant_of, dtype_of, launch, pass_named, relax, shape_of


@dataclass(frozen=True)
class Sparse:
    """A sparse matrix whose pattern is `known` at build time, in any format, or comes at run time as CSR."""

    shape: tuple[int, ...]
    known: SparseTensor | None = None
    computed: Any = None  # the values, unless they are those of `known`
    csr: tuple[Any, Any] | None = None

    @classmethod
    def constant(cls, A: Any) -> Sparse:
        """Wrap a matrix that is known when the module is built."""
        tensor = as_tensor(A)
        return cls(tensor.shape, tensor)

    @classmethod
    def from_csr(cls, builder: Any, indptr: Any, indices: Any, values: Any, shape: tuple[int, int]) -> Sparse:
        """Wrap CSR tensors, which the module checks at each call. The number of entries may be symbolic."""
        rows, cols = checked_shape(shape)
        kinds = dtype_of(indptr), dtype_of(indices)
        if not {*kinds} <= {"int32", "int64"}:
            raise InputTypeError(f"indptr and indices must be int32 or int64, got {' and '.join(kinds)}")
        [count] = shape_of(indices)
        indptr = builder.match_cast(indptr, relax.TensorType((rows + 1,), kinds[0]))
        values = builder.match_cast(
            values, relax.TensorType((count, *shape_of(values)[1:]), dtype_of(values))
        )
        name = pass_named(PORTABLE, _check, (*["size"] * 3, *kinds, "int32", "int32"))
        outputs = [relax.TensorType((size,), "int32") for size in (rows + 1, count)]
        fault = (
            f"indptr must rise from 0 to the number of entries, and each row's indices ascend below {cols}"
        )
        pointers, columns = launch(builder, name, 1, 1, (rows, cols, count, indptr, indices), outputs, fault)
        return cls((rows, cols), None, values, (pointers, columns))

    @property
    def format(self) -> str:
        return self.known.format if self.known else "csr"

    @property
    def nnz(self) -> Any:
        return self.known.nnz if self.known else shape_of(self.indices)[0]

    @property
    def values(self) -> Any:
        if self.computed is not None:
            return self.computed
        assert self.known
        return constant_of(self.known.stored.on_host(self.nnz))

    @property
    def indptr(self) -> Any:
        return self._csr()[0]

    @property
    def indices(self) -> Any:
        return self._csr()[1]

    @property
    def dtype(self) -> str | None:
        """The values' dtype, or None for a matrix of ones, which takes the dtype of its operands."""
        if self.computed is not None:
            return dtype_of(self.computed)
        return None if self.known is None or self.known.stored.is_absent else name_of(self.known.dtype)

    def with_values(self, values: Any) -> Sparse:
        if isinstance(count := shape_of(values)[0], int) and isinstance(self.nnz, int) and count != self.nnz:
            raise InputError(
                f"values must have shape ({self.nnz}, ...), one for each entry; got {shape_of(values)}"
            )
        return replace(self, computed=values)

    def _csr(self) -> tuple[Any, Any]:
        if self.csr is None:
            raise InputError("this pattern is a constant: read it from `known.coords`")
        return self.csr


def _check(k: PassBuilder, rows: Any, cols: Any, count: Any, indptr: Any, indices: Any, *copies: Any) -> Any:
    """Copy CSR arrays to int32, and return 1 if they are invalid. Each failed test sets the sign bit."""
    signs = k.variable(
        -indptr[0] | indptr[0] | indptr[rows] - count | count - indptr[rows] | MAX_SIZE - count
    )
    copies[0][0] = 0
    for row in k.range(0, rows):
        signs.set(signs.value | indptr[row + 1] | indptr[row + 1] - indptr[row])
        copies[0][row + 1] = indptr[row + 1]
    for entry in k.range(0, count):
        signs.set(signs.value | indices[entry] | cols - 1 - indices[entry])
        copies[1][entry] = indices[entry]
    with k.when(signs.value >= 0):
        for row in k.range(0, rows):
            for entry in k.range(indptr[row] + 1, indptr[row + 1]):
                signs.set(signs.value | indices[entry] - indices[entry - 1])
    return signs.value >> 63 & 1
