"""Whole scripts as a SciPy user writes them, each in a new process, with and without autosparse.

    python experiments/scripts.py [SCRIPT ...]

A script's time is that of its process, from start to exit. The kernel cache and Python's bytecode are
warm from one earlier run, and the log is empty.
Times are medians of alternating runs, and each result is compared with SciPy's.
"""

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
from scipy.sparse import linalg

RUNS = 5
MATRICES = {
    "small": "gen:fem:side=6",
    "mesh": "gen:fem:side=32",
    "grid": "gen:stencil:side=700",
    "graph": "gen:rmat:scale=18,degree=16",
    "medium": "gen:rmat:scale=13,degree=16",
}


class Script:
    """The lines in which the two versions of a script differ."""

    def __init__(self, folder, library):
        self.folder, self.uses_autosparse, self.figures = Path(folder), library == "autosparse", {}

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
    return linalg.cg(A, np.arange(A.shape[0]) % 7.0, rtol=0, maxiter=180)[0]


def cg_on_a_grid(script):
    A = script.operator(script.load("grid"))
    return linalg.cg(A, np.arange(A.shape[0]) % 7.0, rtol=0, maxiter=450)[0]


def bicgstab(script):
    A = script.operator(script.load("mesh"))
    return linalg.bicgstab(A, np.arange(A.shape[0]) % 7.0, rtol=0, maxiter=90)[0]


def svds(script):
    A = script.operator(script.load("graph"))
    return linalg.svds(A, k=16, rng=0, return_singular_vectors=False)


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


SCRIPTS = {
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
    """Square matrices are made symmetric and barely diagonally dominant, so that solvers keep iterating."""
    import autosparse as asp

    for name, source in MATRICES.items():
        matrix = sp.csr_array(abs(asp.load(source).to_scipy()), dtype=np.float64)
        if name in ("mesh", "grid"):
            matrix = matrix + matrix.T
            matrix = sp.diags_array(matrix.sum(axis=1) + 1e-6, format="csr") - matrix
        sp.save_npz(folder / f"{name}.npz", matrix, compressed=False)
        print(f"{name}: {source}, {matrix.shape[0]:,} rows, {matrix.nnz:,} entries")


def run(name, library, folder, cache="cache"):
    places = {"AUTOSPARSE_CACHE": cache, "AUTOSPARSE_DB": "log.db", "AUTOSPARSE_MODEL": "model.ubj"}
    environment = os.environ | {variable: str(folder / place) for variable, place in places.items()}
    environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    start = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, __file__, "--run", name, library, folder], env=environment
    )
    return {"seconds": time.perf_counter() - start} | json.loads(output)


def report(label, runs):
    medians = {figure: statistics.median(each[figure] for each in runs) for figure in runs[0]}
    print(
        f"  {label:12}", ", ".join(f"{value:.3g} {figure}" for figure, value in medians.items()), flush=True
    )


def compare(name, folder):
    run(name, "autosparse", folder)
    rounds = [(run(name, "scipy", folder), run(name, "autosparse", folder)) for _ in range(RUNS)]
    ours, theirs = np.load(folder / "autosparse.npy"), np.load(folder / "scipy.npy")
    print(f"{name}: the results differ by {np.linalg.norm(ours - theirs) / np.linalg.norm(theirs):.0e}")
    for label, runs in zip(("SciPy", "autosparse"), zip(*rounds, strict=True), strict=True):
        report(label, runs)
    if name == "first_product":
        report("empty cache", [run(name, "autosparse", folder, f"empty{n}") for n in range(RUNS)])


def main():
    if sys.argv[1:2] == ["--run"]:
        name, library, folder = sys.argv[2:]
        script = Script(folder, library)
        np.save(Path(folder, f"{library}.npy"), SCRIPTS[name](script))
        print(json.dumps(script.figures))
        return
    with tempfile.TemporaryDirectory() as folder:
        write_matrices(Path(folder))
        for name in sys.argv[1:] or SCRIPTS:
            compare(name, Path(folder))


if __name__ == "__main__":
    main()
