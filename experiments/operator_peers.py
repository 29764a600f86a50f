"""The other operators in each library, called as users call them: every call makes its own result.

Each library's first result is checked against a plain float64 one, on a sample of the rows.
"""

import os
import warnings
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import scipy.sparse as sp
from racing import THREAD_COUNTS

import autosparse as asp

DENSE_CELLS = 1 << 24  # up to which a library may also work on the matrix as a dense one


@dataclass(frozen=True)
class Case:
    path: str
    op: str
    features: tuple[int, ...] = ()

    @property
    def arguments(self):
        """Those of `tune` and `compile`."""
        if self.op == "softmax":
            return {"heads": self.features[0]} if self.features else {}
        return {"width": self.features or None} | ({"reduce": "max"} if self.op == "gspmm" else {})

    @cached_property
    def matrix(self):
        A = asp.load(self.path).to_scipy().astype("float32")
        A.data[:] = np.random.default_rng(0).uniform(-1, 1, A.nnz)
        return A

    @cached_property
    def rows(self):
        return np.repeat(np.arange(self.matrix.shape[0]), np.diff(self.matrix.indptr))

    @cached_property
    def new_shape(self):
        """For `reshape`: each new row is as few old ones as divide their number."""
        rows, cols = self.matrix.shape
        joined = next(n for n in range(2, rows + 1) if rows % n == 0)
        return rows // joined, cols * joined

    def operands(self):
        (m, n), rng = self.matrix.shape, np.random.default_rng(1)
        firsts = {"sddmm": (m, n), "attention": (m, n, n), "gspmm": (n,), "segment_sum": (n,)}
        shapes = [(first, *self.features) for first in firsts.get(self.op, ())]
        special = {"softmax": (self.matrix.nnz, *self.features), "add": (m, n), "linear": (*self.features, n)}
        shapes = [special[self.op]] if self.op in special else shapes
        return [2 * rng.random(shape, np.float32) - 1 for shape in shapes]

    def check(self, result, operands):
        A = self.matrix
        if self.op in ("transpose", "reshape", "fill_empty_rows"):
            expected = {
                "transpose": A.T,
                "reshape": A.reshape(self.new_shape),
                "fill_empty_rows": fill_empty(A),
            }
            assert not (expected[self.op] != as_scipy(result)).nnz
            return
        result = np.asarray(result.values if isinstance(result, asp.SparseTensor) else result)
        for row in np.random.default_rng(2).choice(self.rows, 20):
            entries = slice(*A.indptr[row : row + 2])
            got = {"sddmm": entries, "softmax": entries, "linear": (..., row)}.get(self.op, row)
            expected = self._row(row, entries, *operands)
            np.testing.assert_allclose(result[got], expected, 1e-3, 1e-4 * abs(expected).max() + 1e-5)

    def _row(self, row, entries, X, *more):
        columns, values = self.matrix.indices[entries], self.matrix.data[entries].astype("float64")
        if self.op in ("softmax", "attention"):
            scores = (X[row] * more[0][columns]).sum(-1) / X.shape[-1] ** 0.5 if more else X[entries]
            weights = np.exp(scores.astype("float64"))
            weights /= weights.sum(0)
            return (weights[..., None] * more[1][columns]).sum(0) if more else weights
        return {
            "sddmm": lambda: values * (more[0][columns] @ X[row]),
            "gspmm": lambda: (values[:, None] * X[columns]).max(0),
            "segment_sum": lambda: X[columns].sum(0, dtype="float64"),
            "linear": lambda: X[:, columns] @ values,
            "add": lambda: X[row] + self.matrix[[row]].toarray()[0],
        }[self.op]()


def as_scipy(result):
    result = result[0] if isinstance(result, tuple) else result
    return result if sp.issparse(result) else asp.SparseTensor(result).to_scipy()


def fill_empty(A):
    """None of the peers has this operator, so this is the fastest way that we found with SciPy's arrays."""
    empty = A.indptr[1:] == A.indptr[:-1]
    at, indptr = A.indptr[:-1][empty], A.indptr.copy()
    indptr[1:] += np.cumsum(empty, dtype=indptr.dtype)
    arrays = (
        (np.insert(A.data, at, 9), np.insert(A.indices, at, 0))
        if len(at)
        else (A.data.copy(), A.indices.copy())
    )
    return sp.csr_array((*arrays, indptr), shape=A.shape)


def calls_of(library, case, db):
    """A library's calls, checked, as `racing` takes them."""
    os.environ["AUTOSPARSE_DB"], operands = db, case.operands()
    for name, before, call in library(case, operands):
        if before:
            before()
        case.check(call(), operands)
        yield name, "prepared", before, call


def autosparse_library(case, operands):
    import torch

    A = asp.SparseTensor(case.matrix)
    operands = [torch.tensor(operand) for operand in operands]  # as the peers get them
    if case.op == "softmax":
        A, operands = A.with_values(operands.pop()), []
    operands = {"fill_empty_rows": [9], "reshape": [case.new_shape]}.get(case.op, operands)
    for name, config in (("default", "default"), ("tuned", None)):
        yield name, None, partial(asp.compile(case.op, A, config=config, **case.arguments), *operands)
    if case.op == "segment_sum":
        indices, ids = torch.tensor(case.matrix.indices), torch.tensor(case.rows).int()
        yield "function", None, partial(asp.segment_sum, *operands, indices, ids, A.shape[0])


def scipy_library(case, operands):
    A, coo = case.matrix, case.matrix.tocoo()
    calls = {
        "transpose": [lambda: A.T.tocsr()],
        "reshape": [lambda: coo.reshape(case.new_shape)],
        "fill_empty_rows": [lambda: fill_empty(A)],
        "add": [lambda: A + operands[0]],
        "linear": [lambda: operands[0] @ A.T],
    }
    return [("scipy", None, call) for call in calls.get(case.op, ())]


def torch_library(case, operands):
    import torch

    warnings.filterwarnings("ignore", "Sparse")
    peers = TorchPeers(case)
    for name, call in getattr(peers, case.op, lambda *_: ())(*map(torch.tensor, operands)):
        for threads in THREAD_COUNTS:
            yield name, partial(torch.set_num_threads, threads), call


class TorchPeers:
    """Each method yields the ways that torch and PyTorch Geometric have to work out its operator."""

    def __init__(self, case):
        import torch
        import torch_geometric

        self.torch, self.pyg, A = torch, torch_geometric.utils, case.matrix
        self.shape, self.values = A.shape, torch.tensor(A.data)
        self.ptr, self.row, self.col = (torch.tensor(a).long() for a in (A.indptr, case.rows, A.indices))
        self.csr = self.holding(self.values)
        self.short = torch.sparse_csr_tensor(self.ptr.int(), self.col.int(), self.values, A.shape)
        self.is_small = A.shape[0] * A.shape[1] <= DENSE_CELLS

    def holding(self, values):
        return self.torch.sparse_csr_tensor(self.ptr, self.col, values, self.shape)

    def sddmm(self, U, V):
        for A in (self.csr, self.short):
            sampled = partial(self.torch.sparse.sampled_addmm, A, U, V.T, beta=0)
            yield "torch", lambda sampled=sampled: sampled().values().mul_(self.values)
        if self.is_small:
            cells = self.row * self.shape[1] + self.col
            yield "torch", lambda: (U @ V.T).take(cells).mul_(self.values)

    def softmax(self, scores):
        shape = (*self.shape, *scores.shape[1:])
        coo = self.torch.sparse_coo_tensor(self.torch.stack([self.row, self.col]), scores, shape).coalesce()
        yield "torch", lambda: self.torch.sparse.softmax(coo, 1).values()
        yield "pyg", lambda: self.pyg.softmax(scores, ptr=self.ptr)
        yield "pyg", lambda: self.pyg.softmax(scores, self.row, num_nodes=self.shape[0])

    def gspmm(self, X):
        for A in (self.csr, self.short):
            yield "torch", partial(self.torch.sparse.mm, A, X, "amax")  # which PyG's spmm calls too

    def segment_sum(self, data):
        for A in (self.csr, self.short):
            bags = A.col_indices(), data, A.crow_indices()
            yield (
                "torch",
                partial(self.torch.nn.functional.embedding_bag, *bags, mode="sum", include_last_offset=True),
            )

    def attention(self, Q, K, V):
        torch, scale = self.torch, Q.shape[-1] ** -0.5

        def messages():  # as TransformerConv
            scores = (Q.index_select(0, self.row) * K.index_select(0, self.col)).sum(-1) * scale
            weighted = self.pyg.softmax(scores, ptr=self.ptr).unsqueeze(-1) * V.index_select(0, self.col)
            return self.pyg.scatter(weighted, self.row, dim_size=self.shape[0])

        by_head = [array.transpose(0, 1).contiguous() for array in (Q, K, V)]

        def one_head(q, k, v):
            scores = torch.sparse.sampled_addmm(self.csr, q, k.T, beta=0, alpha=scale).values()
            return self.holding(self.pyg.softmax(scores, ptr=self.ptr)) @ v

        yield "pyg", messages
        yield "torch", lambda: torch.stack(list(map(one_head, *by_head)), 1)
        if self.is_small:
            mask = torch.full(self.shape, -torch.inf).index_put((self.row, self.col), torch.zeros(()))
            dense = partial(
                torch.nn.functional.scaled_dot_product_attention, *(a[None] for a in by_head), mask
            )
            yield "torch", lambda: dense()[0].transpose(0, 1)

    def linear(self, X):
        yield "torch", lambda: (self.short @ X.T).T
        if self.is_small or self.csr._nnz() * 50 > self.shape[0] * self.shape[1]:
            yield "torch", partial(self.torch.nn.functional.linear, X, self.csr.to_dense())

    def add(self, D):
        for A in (self.csr, self.csr.to_sparse_coo()):
            yield "torch", partial(self.torch.add, D, A)

    def transpose(self):
        yield "torch", lambda: self.csr.t().to_sparse_csr()
