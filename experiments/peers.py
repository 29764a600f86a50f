"""SpMM and SpMV in each library.

A peer makes, for each variant, two calls: "prepared", on preallocated 64-byte-aligned operands, and
"ordinary", as users write it, which takes a plain NumPy array and returns a new one. A prepared
call writes to Y, unless its library takes no output: then it returns its result.
"""

import ctypes
import os
import sysconfig
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from mkl_sparse import MklMatrix, mkl_library, owned, pointer
from racing import THREAD_COUNTS

import autosparse as asp
from autosparse.runtime.arrays import aligned_empty


@dataclass(frozen=True)
class Case:
    path: str  # of a SciPy file that has the values too
    width: int | None  # None for spmv
    dtype: str
    target: str = "cpu"
    has_ordinary: bool = True  # whether the ordinary calls are raced too

    @property
    def op(self):
        return "spmm" if self.width else "spmv"

    def operands(self):
        A = sp.load_npz(self.path)
        shape = (A.shape[1], self.width) if self.width else (A.shape[1],)
        return A, 2 * np.random.default_rng(1).random(shape, self.dtype) - 1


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


def fbgemm_peer(case, A, X, Y, plain, db):
    """Multiply with torch's weighted `embedding_bag`, which runs a CSR kernel that FBGEMM generates."""
    import torch

    if case.dtype != "float32":  # FBGEMM has no kernel for float64
        return
    keep_freed_memory()
    values = torch.from_numpy(A.data)
    table = torch.from_numpy(X.reshape(len(X), -1))  # a vector is a table of width 1

    def calls(index_dtype):
        indices = torch.from_numpy(A.indices.astype(index_dtype))
        offsets = torch.from_numpy(A.indptr.astype(index_dtype))

        def bag_sums(table):
            # This is what `functional.embedding_bag` calls, without the cost of its checks in Python.
            return torch.embedding_bag(
                table, indices, offsets, per_sample_weights=values, include_last_offset=True
            )[0]

        def ordinary():
            return bag_sums(torch.from_numpy(plain.reshape(len(plain), -1))).numpy()

        for _ in range(16):  # the heap grows for the first few results, before it reuses their memory
            bag_sums(table)
        return partial(bag_sums, table), ordinary

    for index_dtype in (np.int32, np.int64):
        for threads in THREAD_COUNTS:
            yield "fbgemm", partial(torch.set_num_threads, threads), *calls(index_dtype)


def keep_freed_memory():
    """Have glibc reuse large blocks, so that a library with no `out=` pays no page faults for its result."""
    trim_threshold, mmap_max = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX in malloc.h
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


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


def mkl_peer(case, A, X, Y, plain, db):
    mkl = ctypes.CDLL(str(mkl_library()))
    for threads in THREAD_COUNTS:
        mkl.MKL_Set_Num_Threads(threads)
        matrix = MklMatrix(mkl, A, case.width)
        prepared = matrix.bound(pointer(X), pointer(Y))
        yield "mkl", partial(mkl.MKL_Set_Num_Threads, threads), prepared, partial(matrix.product, plain)


def aocl_library():
    """Find AMD's AOCL-DA library. It links AOCL-Sparse and OpenMP, and so gives the functions of both."""
    return next(Path(sysconfig.get_path("platlib"), "aoclda.libs").glob("libaocl-da*.so*"), None)


class AoclMatrix:
    """A CSR matrix that AOCL-Sparse multiplies, optimised for very many calls of one kind if asked."""

    ZERO_BASED, PLAIN, ROW_MAJOR, UNRESTRICTED, CALLS = 0, 111, 0, 1, 1_000_000

    def __init__(self, aocl, A, width, optimise):
        self.aocl, self.width, self.rows = aocl, width, A.shape[0]
        self.handle, self.description = ctypes.c_void_p(), ctypes.c_void_p()
        # The library keeps pointers to these, and may reorder them.
        self.arrays = A.indptr.astype(np.int32), A.indices.astype(np.int32), A.data.copy()
        kind, real = ("s", ctypes.c_float) if A.dtype == np.float32 else ("d", ctypes.c_double)
        self.one, self.zero = real(1), real(0)
        self.multiply = aocl[f"aoclsparse_{kind}{'csrmm' if width else 'mv'}"]
        arrays = map(pointer, self.arrays)
        self.call(f"create_{kind}csr", ctypes.byref(self.handle), self.ZERO_BASED, *A.shape, A.nnz, *arrays)
        self.call("create_mat_descr", ctypes.byref(self.description))
        if optimise:
            hint = "set_mm_hint" if width else "set_mv_hint"
            self.call(hint, self.handle, self.PLAIN, self.description, self.CALLS)
            self.call("set_memory_hint", self.handle, self.UNRESTRICTED)
            self.call("optimize", self.handle)

    def call(self, name, *arguments):
        status = self.aocl[f"aoclsparse_{name}"](*arguments)
        assert status == 0, f"aoclsparse_{name} returned status {status}"

    def bound(self, x, y):
        matrix, width = (self.handle, self.description), self.width
        if width:
            arguments = (self.one, *matrix, self.ROW_MAJOR, x, width, width, self.zero, y, width)
        else:
            arguments = (ctypes.byref(self.one), *matrix, x, ctypes.byref(self.zero), y)
        return owned(partial(self.multiply, self.PLAIN, *arguments), self)

    def product(self, X):
        Y = np.empty((self.rows, *X.shape[1:]), X.dtype)
        if self.width:  # its SpMM multiplies Y by beta even if that is 0, so a NaN in new memory would stay
            Y.fill(0)
        self.bound(pointer(X), pointer(Y))()
        return Y

    def __del__(self):
        self.aocl.aoclsparse_destroy(ctypes.byref(self.handle))
        self.aocl.aoclsparse_destroy_mat_descr(self.description)


def aocl_peer(case, A, X, Y, plain, db):
    """Multiply with AOCL-Sparse, both with and without its optimised form, which is not always the faster."""
    aocl = ctypes.CDLL(str(aocl_library()))
    for threads in THREAD_COUNTS:
        set_threads = partial(aocl.omp_set_num_threads, threads)
        set_threads()
        for optimise in (True, False):
            matrix = AoclMatrix(aocl, A, case.width, optimise)
            yield "aocl", set_threads, matrix.bound(pointer(X), pointer(Y)), partial(matrix.product, plain)


def checker(A, X):
    """Return a check against float64, on a random combination of the features, within rounding."""
    X = X.reshape(len(X), -1)
    mix = np.random.default_rng(1).uniform(0.5, 1, X.shape[1])
    A64 = A.astype(np.float64)
    expected, size = A64 @ np.einsum("ij,j", X, mix), abs(A64) @ np.full(len(X), X.shape[1] ** 0.5)

    def check(result):
        error = abs(np.einsum("ij,j", np.asarray(result).reshape(len(expected), -1), mix) - expected)
        assert (error <= 20 * np.finfo(X.dtype).eps * size).all(), "a wrong result"

    return check


def products(peer, case, db):
    """A peer's calls, checked, as `racing` takes them."""
    A, dense = case.operands()
    X, check = placed(dense, 0), checker(A, dense)
    plain = placed(dense, 16) if case.has_ordinary else None  # where NumPy puts a large array
    Y = aligned_empty((A.shape[0], *X.shape[1:]), X.dtype)
    for name, before, prepared, ordinary in peer(case, A, X, Y, plain, db):
        if before:
            before()
        Y.fill(7)
        returned = prepared()
        check(returned if name == "fbgemm" else Y)
        yield name, "prepared", before, prepared
        if case.has_ordinary:
            check(ordinary())
            yield name, "ordinary", before, ordinary
