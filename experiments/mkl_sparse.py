"""MKL's sparse products, through ctypes. This imports nothing of autosparse, so whole scripts may use it."""

import ctypes
import functools
import sys
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp


class MklDescription(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("mode", ctypes.c_int), ("diag", ctypes.c_int))


def mkl_library():
    return next(Path(sys.prefix, "lib").glob("libmkl_rt.so*"), None)


class MklMatrix:
    """A CSR matrix that MKL has optimised for very many calls of one kind, unless told not to."""

    GENERAL, PLAIN, ROW_MAJOR, AGGRESSIVE, CALLS = MklDescription(20, 40, 50), 10, 101, 81, 1_000_000
    TRANSPOSED = 11

    def __init__(self, mkl, A, width, transposed=False, optimise=True):
        self.operation, self.rows = (self.TRANSPOSED, A.shape[1]) if transposed else (self.PLAIN, A.shape[0])
        self.mkl, self.A, self.width, self.handle = mkl, A, width, ctypes.c_void_p()
        self.kind, real = ("s", ctypes.c_float) if A.dtype == np.float32 else ("d", ctypes.c_double)
        self.one, self.zero = real(1), real(0)
        arrays = [pointer(a) for a in (A.indptr, A.indptr[1:], A.indices, A.data)]
        status = mkl[f"mkl_sparse_{self.kind}_create_csr"](ctypes.byref(self.handle), 0, *A.shape, *arrays)
        if width:
            status |= mkl.mkl_sparse_set_mm_hint(
                self.handle, self.operation, self.GENERAL, self.ROW_MAJOR, width, self.CALLS
            )
        else:
            status |= mkl.mkl_sparse_set_mv_hint(self.handle, self.operation, self.GENERAL, self.CALLS)
        if optimise:
            status |= mkl.mkl_sparse_set_memory_hint(self.handle, self.AGGRESSIVE)
            status |= mkl.mkl_sparse_optimize(self.handle)
        assert status == 0, f"MKL returned status {status}"
        self.multiply = mkl[f"mkl_sparse_{self.kind}_{'mm' if width else 'mv'}"]

    def bound(self, x, y):
        head, n = (self.operation, self.one, self.handle, self.GENERAL), self.width
        rest = (self.ROW_MAJOR, x, n, n, self.zero, y, n) if n else (x, self.zero, y)
        return owned(partial(self.multiply, *head, *rest), self)

    def product(self, X):
        Y = np.empty((self.rows, *X.shape[1:]), X.dtype)
        self.bound(pointer(X), pointer(Y))()
        return Y

    def __del__(self):
        self.mkl.mkl_sparse_destroy(self.handle)


def owned(call, matrix):
    """Keep the matrix, whose handle the call uses, for as long as the call."""
    call.matrix = matrix
    return call


def pointer(array):
    return ctypes.byref(ctypes.c_char.from_buffer(array))


def mkl_array(matrix, optimise):
    """Return a SciPy array whose products run on MKL, as do those of its transpose. It is never changed."""
    mkl = ctypes.CDLL(str(mkl_library()))
    handle = functools.cache(partial(MklMatrix, mkl, matrix, optimise=optimise))

    def multiply(X, transposed):
        return handle(X.shape[1] if X.ndim == 2 else 0, transposed).product(np.ascontiguousarray(X))

    class Products:
        def __matmul__(self, X):
            return multiply(X, self.format == "csc")

        def __rmatmul__(self, X):
            return multiply(X.T, self.format == "csr").T

        def transpose(self, axes=None, copy=False):
            return by_columns if self.format == "csr" else by_rows

    by_rows = type("csr_array", (Products, sp.csr_array), {})(matrix)
    by_columns = type("csc_array", (Products, sp.csc_array), {})(matrix.T)
    return by_rows
