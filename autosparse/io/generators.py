"""Seeded matrices of the families that users have, named like "gen:rmat:scale=14,seed=1"."""

import inspect
import re
from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from autosparse.errors import InputError
from autosparse.io.entries import Entries
from autosparse.pattern import Pattern

PREFIX = "gen:"
_MAX_ENTRIES = 200_000_000


def rmat(rng: np.random.Generator, *, scale: int = 14, degree: int = 16) -> sp.csr_array:
    """A power-law graph of 2**scale nodes, with Graph500's odds. Repeated edges are merged."""
    edges = _limited(degree << min(scale, 40))
    row, col = np.zeros((2, edges), np.int32)
    for _ in range(scale):
        draw = rng.random(edges, np.float32)
        row = row << 1 | (draw >= 0.76)
        col = col << 1 | ((draw >= 0.57) & (draw < 0.76) | (draw >= 0.95))
    label = rng.permutation(1 << scale).astype(np.int32)
    return sp.csr_array((np.ones(edges, bool), (label[row], label[col])), shape=(1 << scale, 1 << scale))


def fem(rng: np.random.Generator, *, side: int = 12, block: int = 3) -> sp.csr_array:
    """A cube of side**3 nodes with `block` unknowns each, coupled to their 27 neighbours."""
    _limited(side**3 * 27 * block**2)
    line = _line(side)
    return sp.kron(sp.kron(sp.kron(line, line, "csr"), line, "csr"), np.ones((block, block), bool), "csr")


def stencil(rng: np.random.Generator, *, side: int = 256, dims: int = 2) -> sp.csr_array:
    """A grid of side**dims points, each coupled to the next along every axis."""
    _limited(side ** min(dims, 40) * (2 * dims + 1))
    matrix = _line(side)
    for _ in range(dims - 1):
        matrix = sp.kronsum(matrix, _line(side), "csr")
    return matrix


def pruned(
    rng: np.random.Generator, *, rows: int = 1024, cols: int = 1024, sparsity: float = 0.9
) -> sp.csr_array:
    """A layer's weights, each dropped with the given probability."""
    if not 0 <= sparsity <= 1:
        raise InputError(f"sparsity must be 0 to 1, got {sparsity}")
    _limited(max(rows, cols, int(rows * cols * (1 - sparsity))))
    height = max(1, 2**22 // cols)
    stripes = [
        sp.random_array((min(height, rows - at), cols), density=1 - sparsity, format="csr", rng=rng).astype(
            bool
        )
        for at in range(0, rows, height)
    ]
    return sp.vstack(stripes, "csr")


GENERATORS: dict[str, Callable[..., sp.csr_array]] = {f.__name__: f for f in (rmat, fem, stencil, pruned)}


def generate(name: str) -> Entries:
    """The matrix that a name describes, with standard normal float32 values."""
    family, *settings = re.split("[:,]", name.removeprefix(PREFIX))
    if family not in GENERATORS:
        raise InputError(f"unknown generator {family!r}: choose from {', '.join(GENERATORS)}")
    options = {**inspect.getfullargspec(GENERATORS[family]).kwonlydefaults, "seed": 0}  # type: ignore[dict-item]
    for key, _, text in (setting.strip().partition("=") for setting in settings if setting):
        if key not in options:
            raise InputError(f"{PREFIX}{family} has no option {key!r}: choose from {', '.join(options)}")
        options[key] = _parsed(key, text, type(options[key]))
    rng = np.random.default_rng(options.pop("seed"))
    matrix = GENERATORS[family](rng, **options)
    pattern = Pattern.from_csr(matrix.indptr, matrix.indices, matrix.shape)
    return Entries(pattern, rng.standard_normal(pattern.nnz, np.float32))


def _parsed(key: str, text: str, kind: type) -> float:
    try:
        value = kind(text)
    except ValueError:
        raise InputError(
            f"{key} must be {'an integer' if kind is int else 'a number'}, got {text!r}"
        ) from None
    least = 1 if kind is int and key != "seed" else 0
    if value < least:
        raise InputError(f"{key} must be at least {least}, got {value}")
    return value


def _line(side: int) -> sp.csr_array:
    return sum(sp.eye_array(side, k=k, dtype=np.float32, format="csr") for k in (-1, 0, 1))


def _limited(entries: int) -> int:
    if entries > _MAX_ENTRIES:
        raise InputError(f"generators stop at {_MAX_ENTRIES:,} entries, and this matrix would have more")
    return entries
