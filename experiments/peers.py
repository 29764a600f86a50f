"""SpMM and SpMV in each library.

A peer makes, for each variant, two calls: "prepared", on preallocated 64-byte-aligned operands, and
"ordinary", as users write it, which takes a plain NumPy array and returns a new one.
"""

import ctypes
import os
import sys
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from racing import THREAD_COUNTS

import autosparse as asp
from autosparse.runtime.arrays import aligned_empty


@dataclass(frozen=True)
class Case:
    path: str
    width: int | None  # None for spmv
    dtype: str
    ones: bool = False
    target: str = "cpu"

    @property
    def op(self):
        return "spmm" if self.width else "spmv"

    def operands(self):
        rng = np.random.default_rng(0)
        A = asp.load(self.path).to_scipy().astype(self.dtype)
        A.data[:] = 1 if self.ones else rng.uniform(-1, 1, A.nnz)
        shape = (A.shape[1], self.width) if self.width else (A.shape[1],)
        return A, rng.uniform(-1, 1, shape).astype(self.dtype)


def placed(array, offset):
    """A copy that starts so many bytes after a cache line."""
    skip = offset // array.itemsize
    copy = aligned_empty((array.size + skip,), array.dtype)[skip:].reshape(array.shape)
    copy[...] = array
    return copy


# Each yields (variant, what to do before timing it, prepared call, ordinary call).


def autosparse_peer(case, A, X, Y, plain, db):
    os.environ["AUTOSPARSE_DB"] = db
    tensor = asp.SparseTensor(A)
    compile = partial(asp.compile, case.op, tensor, width=case.width, target=case.target)
    default, tuned = compile(config="default"), compile()
    assert tuned.origin == "measured"
    yield "default", None, partial(default, X, out=Y), partial(default, plain)
    yield (
        "tuned",
        None,
        partial(tuned, X, out=Y),
        (lambda: tensor @ plain) if case.target == "cpu" else partial(tuned, plain),
    )


def scipy_peer(case, A, X, Y, plain, db):
    from scipy.sparse import _sparsetools  # what `A @ X` calls, and the only way to give it an output

    def prepared():
        Y.fill(0)
        if case.width:
            _sparsetools.csr_matvecs(*A.shape, case.width, A.indptr, A.indices, A.data, X.ravel(), Y.ravel())
        else:
            _sparsetools.csr_matvec(*A.shape, A.indptr, A.indices, A.data, X, Y)

    yield "scipy", None, prepared, lambda: A @ plain


def torch_peer(case, A, X, Y, plain, db):
    import torch

    warnings.filterwarnings("ignore", "Sparse")
    matrix = torch.sparse_csr_tensor(*map(torch.from_numpy, (A.indptr, A.indices, A.data)), size=A.shape)
    x, y = torch.from_numpy(X), torch.from_numpy(Y)
    prepared = partial(torch.addmm if case.width else torch.addmv, y, matrix, x, beta=0, out=y)
    for threads in THREAD_COUNTS:
        yield (
            "torch",
            partial(torch.set_num_threads, threads),
            prepared,
            lambda: (matrix @ torch.from_numpy(plain)).numpy(),
        )


def dense_peer(case, A, X, Y, plain, db):
    from threadpoolctl import ThreadpoolController

    dense, blas = placed(A.toarray(), 0), ThreadpoolController()
    for threads in THREAD_COUNTS:
        yield (
            "dense",
            partial(blas.limit, limits=threads),
            partial(np.matmul, dense, X, out=Y),
            lambda: dense @ plain,
        )


class MklDescription(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("mode", ctypes.c_int), ("diag", ctypes.c_int))


def mkl_library():
    return next(Path(sys.prefix, "lib").glob("libmkl_rt.so*"), None)


class MklMatrix:
    """A CSR matrix that MKL has optimised for very many calls of one kind."""

    GENERAL, PLAIN, ROW_MAJOR, AGGRESSIVE, CALLS = MklDescription(20, 40, 50), 10, 101, 81, 1_000_000

    def __init__(self, mkl, A, width):
        self.mkl, self.A, self.width, self.handle = mkl, A, width, ctypes.c_void_p()
        self.kind, real = ("s", ctypes.c_float) if A.dtype == np.float32 else ("d", ctypes.c_double)
        self.one, self.zero = real(1), real(0)
        arrays = [pointer(a) for a in (A.indptr, A.indptr[1:], A.indices, A.data)]
        status = mkl[f"mkl_sparse_{self.kind}_create_csr"](ctypes.byref(self.handle), 0, *A.shape, *arrays)
        if width:
            status |= mkl.mkl_sparse_set_mm_hint(
                self.handle, self.PLAIN, self.GENERAL, self.ROW_MAJOR, width, self.CALLS
            )
        else:
            status |= mkl.mkl_sparse_set_mv_hint(self.handle, self.PLAIN, self.GENERAL, self.CALLS)
        status |= mkl.mkl_sparse_set_memory_hint(self.handle, self.AGGRESSIVE) | mkl.mkl_sparse_optimize(
            self.handle
        )
        assert status == 0, f"MKL returned status {status}"
        self.multiply = mkl[f"mkl_sparse_{self.kind}_{'mm' if width else 'mv'}"]

    def bound(self, x, y):
        head, n = (self.PLAIN, self.one, self.handle, self.GENERAL), self.width
        rest = (self.ROW_MAJOR, x, n, n, self.zero, y, n) if n else (x, self.zero, y)
        return partial(self.multiply, *head, *rest)

    def product(self, X):
        Y = np.empty((self.A.shape[0], *X.shape[1:]), X.dtype)
        self.bound(pointer(X), pointer(Y))()
        return Y

    def __del__(self):
        self.mkl.mkl_sparse_destroy(self.handle)


def pointer(array):
    return ctypes.byref(ctypes.c_char.from_buffer(array))


def mkl_peer(case, A, X, Y, plain, db):
    mkl = ctypes.CDLL(str(mkl_library()))
    for threads in THREAD_COUNTS:
        mkl.MKL_Set_Num_Threads(threads)
        matrix = MklMatrix(mkl, A, case.width)
        prepared = matrix.bound(pointer(X), pointer(Y))
        yield "mkl", partial(mkl.MKL_Set_Num_Threads, threads), prepared, partial(matrix.product, plain)


def check(result, A, X):
    """Against float64, on a random combination of the features, within rounding of the terms' size."""
    X, result = (np.asarray(a).reshape(len(a), -1) for a in (X, result))
    mix = np.random.default_rng(1).uniform(0.5, 1, X.shape[1])
    A64 = A.astype(np.float64)
    error = abs(np.einsum("ij,j", result, mix) - A64 @ np.einsum("ij,j", X, mix))
    size = abs(A64) @ np.full(len(X), X.shape[1] ** 0.5)
    assert (error <= 20 * np.finfo(X.dtype).eps * size).all(), "a wrong result"


def products(peer, case, db):
    """A peer's calls, checked, as `racing` takes them."""
    A, dense = case.operands()
    X, plain = placed(dense, 0), placed(dense, 16)  # where NumPy puts a large array
    Y = aligned_empty((A.shape[0], *X.shape[1:]), X.dtype)
    for name, before, prepared, ordinary in peer(case, A, X, Y, plain, db):
        if before:
            before()
        Y.fill(7)
        prepared()
        check(Y, A, X)
        check(ordinary(), A, X)
        yield name, "prepared", before, prepared
        yield name, "ordinary", before, ordinary
