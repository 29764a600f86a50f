"""Whole scripts as a SciPy user writes them, each in a new process, with and without autosparse.

    python experiments/scripts.py [SCRIPT ...] [--runs N] [--folder FOLDER]

A script's time is that of its process, from start to exit. The kernel cache and Python's bytecode are
warm from one earlier run, and the log is empty.
Times are medians of alternating runs, and each result is compared with SciPy's.
The jobs on `asp.csr_array` and `asp.linalg` also run on MKL's products, in the fastest of `MKL_SETTINGS`.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import scipy.sparse as sp

MATRICES = {
    "small": "gen:fem:side=6",
    "mesh": "gen:fem:side=32",
    "grid": "gen:stencil:side=700",
    "graph": "gen:rmat:scale=18,degree=16",
    "medium": "gen:rmat:scale=13,degree=16",
    "elements": "gen:fem:side=51",
    "web": "gen:rmat:scale=20,degree=10",
    "friends": "gen:social:nodes=1000000,degree=10",
    "documents": "gen:words:rows=100000,cols=50000,length=120",
}
POISSON = {"square": (1000, 1000), "cube": (100, 100, 100)}
MKL_SETTINGS = {
    "mkl, optimised": {},
    "mkl": {},
    "mkl, optimised, one thread": {"MKL_NUM_THREADS": "1"},
    "mkl, optimised, one BLAS thread": {"OPENBLAS_NUM_THREADS": "1"},
}


class Script:
    """The lines in which the two versions of a script differ."""

    def __init__(self, folder, library):
        self.folder, self.uses_autosparse, self.figures = Path(folder), library == "autosparse", {}
        self.library = library

    def load(self, name):
        return sp.load_npz(self.folder / f"{name}.npz")

    def tensor(self, matrix):
        if not self.uses_autosparse:
            return matrix
        import autosparse as asp

        return asp.SparseTensor(matrix)

    def operator(self, matrix):
        if not self.uses_autosparse:
            return matrix
        import autosparse as asp

        return asp.aslinearoperator(matrix)

    def array(self, matrix):
        if self.library in MKL_SETTINGS:
            from mkl_sparse import mkl_array

            return mkl_array(matrix, optimise="optimised" in self.library)
        if not self.uses_autosparse:
            return matrix
        import autosparse as asp

        return asp.csr_array(matrix)

    def jacobi_cg(self, name):
        A = self.load(name)
        b, M = np.random.default_rng(0).random(A.shape[0]), sp.diags_array(1 / A.diagonal())
        if self.uses_autosparse:
            import autosparse as asp

            x, info = asp.linalg.cg(A, b, M=M, rtol=1e-8)
        else:
            x, info = sp.linalg.cg(self.array(A), b, M=M, rtol=1e-8)
        assert info == 0
        return x

    def pagerank(self, name):
        """100 steps, as NetworkX writes them."""
        A = self.array(self.load(name))
        dangling, x = np.flatnonzero(A.sum(axis=1) == 0), np.full(A.shape[0], 1 / A.shape[0])
        for _ in range(100):
            last, x = x, 0.85 * (x @ A + x[dangling].sum() / len(x)) + 0.15 / len(x)
            change = np.abs(x - last).sum()
        assert change < 1e-6
        return x


def megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def first_product(script):
    matrix = script.load("small")
    memory, start = megabytes(), time.perf_counter()
    y = script.tensor(matrix) @ np.ones(matrix.shape[1])
    script.figures["seconds from the import"] = time.perf_counter() - start
    script.figures["MB"] = megabytes() - memory
    return y


def slowest_product(script):
    A = script.tensor(script.load("mesh"))
    x, seconds = np.ones(A.shape[1]), []
    for _ in range(2001 if script.uses_autosparse else 200):
        start = time.perf_counter()
        y = A @ x
        seconds.append(time.perf_counter() - start)
    script.figures["usual ms"] = 1e3 * statistics.median(seconds)
    script.figures["slowest ms"] = 1e3 * max(seconds[1:])
    return y


def widths(script):
    A = script.tensor(script.load("medium").astype(np.float32))
    blocks = [np.ones((A.shape[1], width), np.float32) for width in range(1, 151)]
    for name in ("first round ms", "second round ms"):
        start = time.perf_counter()
        for X in blocks:
            Y = A @ X
        script.figures[name] = 1e3 * (time.perf_counter() - start)
    return Y


def cg(script):
    A = script.operator(script.load("mesh"))
    return sp.linalg.cg(A, np.arange(A.shape[0]) % 7.0, rtol=0, maxiter=180)[0]


def cg_on_a_grid(script):
    A = script.operator(script.load("grid"))
    return sp.linalg.cg(A, np.arange(A.shape[0]) % 7.0, rtol=0, maxiter=450)[0]


def bicgstab(script):
    A = script.operator(script.load("mesh"))
    return sp.linalg.bicgstab(A, np.arange(A.shape[0]) % 7.0, rtol=0, maxiter=90)[0]


def svds(script):
    A = script.operator(script.load("graph"))
    return sp.linalg.svds(A, k=16, rng=0, return_singular_vectors=False)


def pagerank(script):
    links = script.load("graph")
    A, degrees = script.tensor(links), np.maximum(links.sum(axis=0), 1e-9)
    rank = np.full(len(degrees), 1 / len(degrees))
    for _ in range(150):
        rank = 0.85 * (A @ (rank / degrees)) + 0.15 / len(rank)
    return rank


def with_values(script, copy=True):
    matrix = script.load("mesh")
    A, y, steps = script.tensor(matrix), np.zeros(matrix.shape[0]), [matrix.data, 0.5 * matrix.data]
    for step in range(180):
        if script.uses_autosparse:
            A = A.with_values(steps[step % 2], copy=copy)
        else:
            A.data = steps[step % 2]
        y += A @ np.full(len(y), float(step))
    return y


def with_shared_values(script):
    return with_values(script, copy=False)


def changing_values(script):
    matrix = script.load("mesh")
    A, y, steps = script.operator(matrix), np.zeros(matrix.shape[0]), [matrix.data, 0.5 * matrix.data]
    for step in range(180):
        matrix.data = steps[step % 2]
        y += A @ np.full(len(y), float(step))
    return y


def truncated_svd(script):
    from sklearn.decomposition import TruncatedSVD

    X = script.array(script.load("documents"))
    return TruncatedSVD(100, random_state=0).fit(X).singular_values_


def logistic_regression(script):
    from sklearn.linear_model import LogisticRegression

    X, y = script.array(script.load("documents")), np.load(script.folder / "topics.npy")
    return LogisticRegression(max_iter=1000).fit(X, y).predict_proba(X)


JOBS = {
    "poisson_2d": lambda script: script.jacobi_cg("square"),
    "poisson_3d": lambda script: script.jacobi_cg("cube"),
    "elements": lambda script: script.jacobi_cg("elements"),
    "pagerank_web": lambda script: script.pagerank("web"),
    "pagerank_friends": lambda script: script.pagerank("friends"),
    "truncated_svd": truncated_svd,
    "logistic_regression": logistic_regression,
}
SCRIPTS = JOBS | {
    function.__name__: function
    for function in (
        first_product,
        slowest_product,
        widths,
        cg,
        cg_on_a_grid,
        bicgstab,
        svds,
        pagerank,
        with_values,
        with_shared_values,
        changing_values,
    )
}


def write_matrices(folder):
    """The solvers' matrices are made symmetric and barely diagonally dominant, to keep them iterating."""
    from sklearn.feature_extraction.text import TfidfTransformer

    import autosparse as asp

    def save(name, matrix):
        matrix = sp.csr_array(matrix, dtype=np.float64)
        matrix.indices, matrix.indptr = sp.safely_cast_index_arrays(matrix)
        sp.save_npz(folder / f"{name}.npz", matrix, compressed=False)
        print(f"{name}: {matrix.shape[0]:,} rows, {matrix.nnz:,} entries")

    for name, sides in POISSON.items():
        save(name, -sp.linalg.LaplacianNd(sides, boundary_conditions="dirichlet").tosparse())
    for name, source in MATRICES.items():
        matrix = sp.csr_array(abs(asp.load(source).to_scipy()), dtype=np.float64)
        if name in ("mesh", "grid", "elements"):
            matrix = matrix + matrix.T
            matrix = sp.diags_array(matrix.sum(axis=1) + 1e-6, format="csr") - matrix
        elif name in ("web", "friends"):
            matrix = sp.diags_array(1 / np.maximum(np.diff(matrix.indptr), 1)) @ matrix.sign()
            matrix.sort_indices()
        elif name == "documents":
            matrix = TfidfTransformer().fit_transform(matrix.ceil())
            scores = matrix @ np.random.default_rng(0).standard_normal((matrix.shape[1], 10))
            np.save(folder / "topics.npy", (scores - scores.mean(axis=0)).argmax(axis=1))
        save(name, matrix)


def run(name, library, folder, cache="cache"):
    places = {"AUTOSPARSE_CACHE": cache, "AUTOSPARSE_DB": "log.db", "AUTOSPARSE_MODEL": "model.ubj"}
    environment = os.environ | {variable: str(folder / place) for variable, place in places.items()}
    environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    environment |= MKL_SETTINGS.get(library, {})
    start = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, __file__, "--run", name, library, folder], env=environment
    )
    return {"seconds": time.perf_counter() - start} | json.loads(output)


def report(label, runs):
    medians = {figure: statistics.median(each[figure] for each in runs) for figure in runs[0]}
    print(
        f"  {label:26}", ", ".join(f"{value:.3g} {figure}" for figure, value in medians.items()), flush=True
    )


def compare(name, folder, runs):
    run(name, "autosparse", folder)
    rounds = {"scipy": [], "autosparse": []}
    if name in JOBS:
        trials = {library: run(name, library, folder) for library in MKL_SETTINGS}
        fastest = min(trials, key=lambda library: trials[library]["seconds"])
        rounds[fastest] = [trials[fastest]]
    for done in range(runs):
        for library, results in rounds.items():
            if len(results) == done:
                results.append(run(name, library, folder))
    theirs, *others = (np.load(folder / f"{library}.npy") for library in rounds)
    error = max(np.linalg.norm(each - theirs) for each in others) / np.linalg.norm(theirs)
    print(f"{name}: the results differ by {error:.0e}")
    for library, results in rounds.items():
        report(library, results)
    if name == "first_product":
        report("empty cache", [run(name, "autosparse", folder, f"empty{n}") for n in range(runs)])


def main():
    if sys.argv[1:2] == ["--run"]:
        name, library, folder = sys.argv[2:]
        script = Script(folder, library)
        np.save(Path(folder, f"{library}.npy"), SCRIPTS[name](script))
        print(json.dumps(script.figures))
        return
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scripts", nargs="*", default=list(SCRIPTS))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="keeps the matrices and the kernel cache for another run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := arguments.folder or Path(temporary)).mkdir(exist_ok=True)
        if not (folder / "documents.npz").exists():
            write_matrices(folder)
        for name in arguments.scripts:
            compare(name, folder, arguments.runs)


if __name__ == "__main__":
    main()
