"""The cases of `benchmark.py --targets`, which sets each kind of product against its target."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from summary import LARGE

import autosparse as asp

NODE_BLOCKS = {"copter2": 3, "mdual": 5}  # meshes that are made into finite elements, with their unknowns
POISSON_SIDE = 128


class Matrix(NamedTuple):
    family: str
    name: str
    load: Callable[[], sp.csr_array]


def paths(folder):
    return sorted(path for path in folder.rglob("*") if path.suffix in (".npz", ".mtx"))


def files(paths):
    return [Matrix(path.parent.name, path.stem, partial(load, path)) for path in paths]


def matrices(daily, paths):
    """Return the daily files, the family `large`, finite elements on two meshes, and a Poisson problem."""
    found = files(path for path in paths if path in daily or path.parent.name == "large")
    for path in paths:
        if block := NODE_BLOCKS.get(path.stem):
            found.append(Matrix("elements", f"{path.stem}_{block}x{block}", partial(elements, path, block)))
    return [*found, Matrix("stencil", "poisson3d", partial(poisson, POISSON_SIDE))]


def calls(matrix, S):
    """Yield each call to make on a matrix, with the values that it should have."""
    if matrix.family == "stencil":
        yield "spmv-f64", "own"
        return
    for call in ("spmv", "spmm32", "spmm128") if S.nnz < LARGE else ("spmv-f64", "spmm64"):
        yield call, "random"
    is_symmetric = matrix.family == "elements" or (
        S.shape[0] == S.shape[1] and not (ones(S) != ones(S).T).nnz
    )
    if is_symmetric and matrix.family in ("mesh", "large"):
        yield "spmv-f64", "laplacian"
    elif matrix.family in ("graph", "large"):
        yield "spmv-f64", "ones"
    elif is_symmetric:
        yield "spmv-f64", "symmetric"


def with_values(S, values):
    """Return a matrix with S's pattern, and in a Laplacian its diagonal too."""
    if values == "own":
        return S
    if values == "ones":
        return ones(S)
    if values == "laplacian":
        return sp.csr_array(sp.diags_array(ones(S).sum(axis=1)) - ones(S))
    if values == "scaled":  # as in PageRank
        return sp.csr_array((1 / np.bincount(S.indices)[S.indices], S.indices, S.indptr), shape=S.shape)
    rng = np.random.default_rng(0)
    data = rng.geometric(0.3, S.nnz) if values == "counts" else rng.uniform(-1, 1, S.nnz)
    S = sp.csr_array((data.astype(float), S.indices, S.indptr), shape=S.shape)
    return (S + S.T) / 2 if values == "symmetric" else S


def load(path):
    return asp.load(str(path)).to_scipy()


def ones(S):
    return sp.csr_array((np.ones(S.nnz), S.indices, S.indptr), shape=S.shape)


def elements(path, block):
    nodes = ones(load(path))
    nodes = sp.csr_array(nodes + sp.eye_array(nodes.shape[0]))
    blocks = np.ones((nodes.nnz, block, block), np.float32)
    return sp.bsr_array((blocks, nodes.indices, nodes.indptr)).tocsr()


def poisson(side):
    line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sp.csr_array(sp.kronsum(sp.kronsum(line, line), line))
