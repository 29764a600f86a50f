"""Products of two SciPy matrices on `spgemm`, with the format and the dtypes that SciPy would give."""

from __future__ import annotations

from typing import Any

import numpy as np

from autosparse.api.products import multiply_csr
from autosparse.dtypes import name_of
from autosparse.errors import InputError
from autosparse.scipy.live_pattern import KERNEL_DTYPES

LEAST_WORK = 300_000  # multiplications, below which SciPy is as fast

_DTYPES = (*KERNEL_DTYPES, "int32", "int64")


def multiply_sparse(left: Any, right: Any) -> Any:
    """Return `left @ right` in the class of `left`, which is CSR or CSC, or None where SciPy should do it."""
    if left.ndim != 2 or right.ndim != 2 or left.shape[1] != right.shape[0]:
        return None
    work = left.nnz * right.nnz / max(right.shape[0], 1)  # if the entries are evenly spread
    if work < max(LEAST_WORK, 1) or name_of(np.promote_types(left.dtype, right.dtype)) not in _DTYPES:
        return None
    right = right.asformat(left.format)
    try:
        data, *indices = multiply_csr(left, right) if left.format == "csr" else multiply_csr(right.T, left.T)
    except MemoryError:
        raise
    except InputError:  # such as a result that needs 64-bit indices
        return None
    index_dtype = np.result_type(left.indices, left.indptr, right.indices, right.indptr)
    arrays = data, *(each.astype(index_dtype, copy=False) for each in indices)
    return type(left)(arrays, shape=(left.shape[0], right.shape[1]))
