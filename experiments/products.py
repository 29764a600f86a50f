"""Time sparse times sparse products and triangular solves, beside SciPy and MKL.

    python experiments/products.py FOLDER {spgemm,solve} [--budget SECONDS] [--out results.csv]

docs/operators.md gives the method. A run that is stopped goes on from its CSV file.
"""

import argparse
import csv
import ctypes
import os
import statistics
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import targets
from mkl_sparse import MklDescription, MklMatrix, mkl_library, pointer
from peers import keep_freed_memory
from racing import THREAD_COUNTS, Peer, race
from scipy.sparse.linalg import spsolve_triangular

import autosparse as asp
from autosparse.api.structure import Structure
from autosparse.api.tensor import tensor_of

MOST_ENTRIES = 100_000_000
SOLVED_FAMILIES = ("scientific", "mesh")
COLUMNS = ["family", "matrix", "call", "entries", "function", "function_kept", "scipy", "mkl"]


@dataclass(frozen=True)
class Case:
    path: Path
    call: str  # "A@A", "A@A.T" or "solve"
    dtype: str

    def operands(self):
        """Return A, with B or with a vector. A solve takes the lower triangle, with a dominant diagonal."""
        rng = np.random.default_rng(0)
        A = asp.load(self.path).to_scipy().astype(self.dtype)
        A.sum_duplicates()
        A.data[:] = rng.uniform(0.1, 1, A.nnz)
        if self.call != "solve":
            return A, A if self.call == "A@A" else A.T.tocsr()
        A = sp.tril(A, -1, "csr")
        A = (A + sp.diags_array(A.sum(axis=1) + 1)).tocsr().astype(self.dtype)
        return A, rng.uniform(-1, 1, A.shape[0]).astype(self.dtype)

    def entries(self):
        """Return the entries of the result or of the triangle, or None if the case is left out."""
        rows, cols = asp.load(self.path).shape
        if rows != cols and self.call != "A@A.T":
            return None
        A, B = self.operands()
        if self.call == "solve":
            return A.nnz if self.path.parent.name in SOLVED_FAMILIES else None
        total, B = 0, asp.SparseTensor(B)
        for start in range(0, rows, step := max(1, MOST_ENTRIES // B.shape[1])):
            if (total := total + (A[start : start + step] @ B).nnz) >= MOST_ENTRIES:
                return None
        return total


def check(result, case, A, other):
    tolerance = 1000 * np.finfo(case.dtype).eps
    if case.call == "solve":
        assert np.allclose(A @ result, other, tolerance, tolerance), "a wrong solution"
    else:
        x = np.random.default_rng(1).uniform(0.5, 1, other.shape[1])
        assert np.allclose(result @ x, A @ (other @ x), tolerance, 0), "a wrong product"


# Each yields what `racing` takes. In a product, "prepared" has no pattern yet and "kept" has.


def autosparse_peer(case, db):
    keep_freed_memory()
    os.environ["AUTOSPARSE_DB"] = db
    matrix, other = case.operands()
    A = asp.SparseTensor(matrix)
    if case.call == "solve":
        check(asp.solve_triangular(A, other), case, matrix, other)
        yield "function", "prepared", None, partial(asp.solve_triangular, A, other, out=np.empty_like(other))
        return
    B = A if other is matrix else asp.SparseTensor(other)

    def first_product():
        """Multiply patterns that have never met, which leaves nothing chosen or kept from earlier calls."""
        return tensor_of(Structure.of(A.pattern.viewed_as(A.shape)), A.stored) @ B

    for call in (first_product, lambda: A @ B, lambda: A @ B):
        check((C := call()).pattern.to_scipy(C.values), case, matrix, other)
    yield "function", "prepared", None, first_product
    yield "function", "kept", None, lambda: A @ B


def scipy_peer(case, db):
    keep_freed_memory()
    A, other = case.operands()
    yield (
        "scipy",
        "prepared",
        None,
        partial(spsolve_triangular if case.call == "solve" else A.__class__.dot, A, other),
    )


class Mkl:
    """MKL's inspector-executor calls, on matrices that it has been handed beforehand."""

    LOWER = MklDescription(23, 40, 50)

    def __init__(self, threads, *matrices):
        self.library, self._matrices = ctypes.CDLL(str(mkl_library())), matrices
        self.set_threads = partial(self.library.MKL_Set_Num_Threads, threads)
        self.set_threads()
        self.dtype, self.handles = matrices[0].dtype, [ctypes.c_void_p() for _ in matrices]
        self.kind, self.one = (
            ("s", ctypes.c_float(1)) if self.dtype == np.float32 else ("d", ctypes.c_double(1))
        )
        for handle, A in zip(self.handles, matrices, strict=True):
            arrays = map(pointer, (A.indptr, A.indptr[1:], A.indices, A.data))
            self.call(f"{self.kind}_create_csr", ctypes.byref(handle), 0, *A.shape, *arrays)

    def call(self, name, *arguments):
        status = self.library[f"mkl_sparse_{name}"](*arguments)
        assert status == 0, f"mkl_sparse_{name} returned status {status}"

    def solver(self, b, x, optimise):
        [handle] = self.handles
        if optimise:
            self.call("set_sv_hint", handle, MklMatrix.PLAIN, self.LOWER, MklMatrix.CALLS)
            self.call("set_memory_hint", handle, MklMatrix.AGGRESSIVE)
            self.call("optimize", handle)
        solve = self.library[f"mkl_sparse_{self.kind}_trsv"]
        return partial(solve, MklMatrix.PLAIN, self.one, handle, self.LOWER, pointer(b), pointer(x))

    def product(self):
        """Multiply, and leave the result's rows unsorted."""
        self.call("spmm", MklMatrix.PLAIN, *self.handles, ctypes.byref(result := ctypes.c_void_p()))
        self.call("destroy", result)

    def __del__(self):
        for handle in self.handles:
            self.library.mkl_sparse_destroy(handle)


def mkl_peer(case, db):
    keep_freed_memory()
    A, other = case.operands()
    for threads in THREAD_COUNTS:
        if case.call != "solve":
            mkl = Mkl(threads, A, other)
            yield "mkl", "prepared", mkl.set_threads, mkl.product
            continue
        for optimise in (True, False):
            mkl, x = Mkl(threads, A), np.empty_like(other)
            (solve := mkl.solver(other, x, optimise))()
            check(x, case, A, other)
            yield "mkl", "prepared", lambda mkl=mkl: mkl.set_threads(), solve


def tune(case, budget, db):
    A, other = case.operands()
    if case.call == "solve":
        asp.tune("solve_triangular", A, budget=budget, db=db)
    else:
        asp.tune("spgemm", A, B=other, budget=budget, db=db)


def print_summary(rows):
    for ours in ("function", "function_kept"):
        for peer in ("scipy", "mkl"):
            if gains := [float(row[peer]) / float(row[ours]) for row in rows if row.get(ours)]:
                mean = statistics.geometric_mean(gains)
                print(
                    f"{ours}: {mean:.2f}x {peer} in {len(gains)} cases ({min(gains):.2f} to {max(gains):.2f})"
                )


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="of .npz and .mtx files; a subfolder names their family")
    parser.add_argument("op", choices=["spgemm", "solve"])
    parser.add_argument("--out", type=Path, help="a CSV file to write, or to go on from")
    parser.add_argument("--budget", type=float, help="seconds of tuning for each case. Default: no tuning")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float64")
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def main():
    args = arguments()
    paths = targets.paths(args.folder)
    calls = ["solve"] if args.op == "solve" else ["A@A", "A@A.T"]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        file = stack.enter_context((args.out or scratch / "results.csv").open("a+", newline=""))
        file.seek(0)
        rows, writer = list(csv.DictReader(file)), csv.DictWriter(file, COLUMNS, lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        contestants = [stack.enter_context(Peer(peer)) for peer in (autosparse_peer, scipy_peer, mkl_peer)]
        done = {(row["matrix"], row["call"]) for row in rows}
        for case in (Case(path, call, args.dtype) for path in paths for call in calls):
            if (case.path.stem, case.call) in done:
                continue
            row = {"family": case.path.parent.name, "matrix": case.path.stem, "call": case.call}
            if entries := case.entries():
                db = str(scratch / f"{len(rows)}.db")
                if args.budget:
                    tune(case, args.budget, db)
                row |= {"entries": entries} | race(case, contestants, db, args.rounds)
                print(*(f"{name}={value}" for name, value in row.items()), flush=True)
            rows.append(row)
            writer.writerow(row)
            file.flush()
        print_summary(rows)


if __name__ == "__main__":
    main()
