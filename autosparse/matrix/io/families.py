"""Seeded generators of realistic patterns. A function's keywords are its generator's options."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from autosparse.errors import InputError
from autosparse.matrix.integers import ceil_div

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
    _limited(max(rows, cols, int(rows * cols * (1 - _share("sparsity", sparsity)))))
    height = max(1, 2**22 // cols)
    stripes = [
        sp.random_array((min(height, rows - at), cols), density=1 - sparsity, format="csr", rng=rng).astype(
            bool
        )
        for at in range(0, rows, height)
    ]
    return sp.vstack(stripes, "csr")


def layer(
    rng: np.random.Generator,
    *,
    rows: int = 1024,
    cols: int = 1024,
    sparsity: float = 0.9,
    skew: float = 0.4,
    block: int = 1,
) -> sp.csr_array:
    """Weights pruned by magnitude in `block` x `block` squares, where some rows and columns matter more."""
    _limited(rows * cols)
    shape = ceil_div(rows, block), ceil_div(cols, block)
    size = abs(rng.standard_normal(shape, np.float32))
    size *= rng.lognormal(0, skew / 2, (shape[0], 1))
    size *= rng.lognormal(0, skew / 2, shape[1])
    kept = sp.csr_array(size > np.quantile(size, _share("sparsity", sparsity)))
    return sp.kron(kept, np.ones((block, block), bool), "csr")[:rows, :cols]


def social(
    rng: np.random.Generator,
    *,
    nodes: int = 20000,
    degree: int = 10,
    skew: float = 1.2,
    local: float = 0.3,
    crawl: float = 0.5,
) -> sp.csr_array:
    """An undirected graph. A share of its edges is `local`, and with `crawl` its hubs have low numbers."""
    edges = _limited(nodes * degree) // 2
    row, col = rng.choice(nodes, (2, edges), p=_popularity(rng, nodes, skew, _share("crawl", crawl)))
    near = (row + rng.laplace(0, 2 * degree, edges).astype(int)) % nodes
    col = np.where(rng.random(edges) < _share("local", local), near, col)
    return _graph(row, col, np.arange(nodes))


def words(
    rng: np.random.Generator,
    *,
    rows: int = 5000,
    cols: int = 5000,
    length: int = 50,
    spread: float = 0.6,
    skew: float = 1.3,
    crawl: float = 0.0,
) -> sp.csr_array:
    """Documents by words. With `crawl`, the common words have low numbers."""
    _limited(max(entries := rows * length, cols))
    row = np.repeat(np.arange(rows), rng.multinomial(entries, _popularity(rng, rows, spread, 0)))
    return _ones(
        row, rng.choice(cols, entries, p=_popularity(rng, cols, skew, _share("crawl", crawl))), (rows, cols)
    )


def mesh(
    rng: np.random.Generator,
    *,
    nodes: int = 4000,
    degree: int = 8,
    block: int = 3,
    dims: int = 2,
    fixed: float = 0.05,
    shuffle: float = 0.0,
) -> sp.csr_array:
    """An unstructured mesh, with `block` unknowns at each node. A share of them is `fixed`, and left out."""
    from scipy.spatial import KDTree

    _limited(nodes * max(2 * degree * block**2, dims))
    points = rng.random((nodes, dims)) * nodes ** (1 / dims)
    points = points[np.lexsort([points[:, 0], *points[:, 1:].astype(int).T])]
    nearest = KDTree(points).query(points, range(1, min(degree, nodes) + 1))[1]
    free = np.flatnonzero(rng.random(nodes * block) >= _share("fixed", fixed))
    links = _graph(
        np.repeat(np.arange(nodes), nearest.shape[1]), nearest.ravel(), _numbers(rng, nodes, shuffle)
    )
    return sp.kron(links, np.ones((block, block), bool), "csr")[free][:, free]


def roads(
    rng: np.random.Generator, *, side: int = 200, kept: float = 0.65, shuffle: float = 0.3
) -> sp.csr_array:
    """A grid of side**2 junctions, with a share of its streets `kept`."""
    junctions = np.arange(_limited(4 * side**2) // 4).reshape(side, side)
    start = np.append(junctions[:, :-1], junctions[:-1])
    end = np.append(junctions[:, 1:], junctions[1:])
    exists = rng.random(len(start)) < _share("kept", kept)
    return _graph(start[exists], end[exists], _numbers(rng, side**2, shuffle))


def clusters(
    rng: np.random.Generator,
    *,
    nodes: int = 20000,
    degree: int = 16,
    size: int = 100,
    inside: float = 0.8,
    skew: float = 0.7,
    shuffle: float = 1.0,
) -> sp.csr_array:
    """An undirected graph of communities of `size` nodes, with a share of its edges `inside` them."""
    edges = _limited(nodes * degree) // 2
    row, far = rng.choice(nodes, (2, edges), p=_popularity(rng, nodes, skew, 0))
    near = (row - row % size + rng.integers(size, size=edges)) % nodes
    col = np.where(rng.random(edges) < _share("inside", inside), near, far)
    return _graph(row, col, _numbers(rng, nodes, shuffle))


def circuit(
    rng: np.random.Generator, *, nodes: int = 20000, degree: int = 6, rails: int = 8, local: float = 0.8
) -> sp.csr_array:
    """A diagonal, wires of which a share is `local`, and a few `rails` that reach many nodes."""
    wires, each = _limited(nodes * degree) // 2, np.arange(nodes)
    row, far = rng.integers(nodes, size=(2, wires))
    col = np.where(rng.random(wires) < _share("local", local), (row + rng.geometric(0.2, wires)) % nodes, far)
    col[: wires // 8] = rng.choice(rng.integers(nodes, size=_limited(rails)), wires // 8)
    return _ones(np.concatenate([each, row, col]), np.concatenate([each, col, row]), (nodes, nodes))


def program(
    rng: np.random.Generator, *, rows: int = 10000, cols: int = 40000, length: int = 3, coupling: int = 20
) -> sp.csr_array:
    """A linear program's staircase, with `length` entries in a column, and a few `coupling` rows."""
    col = np.repeat(np.arange(cols), _limited(max(cols * length, rows)) // cols)
    row = (col * rows // cols + rng.laplace(0, 1 + rows / 200, len(col)).astype(int)) % rows
    row[::length] = rng.integers(min(coupling, rows), size=len(row[::length]))
    return _ones(row, col, (rows, cols))


FAMILIES: dict[str, Callable[..., sp.csr_array]] = {
    f.__name__: f
    for f in (rmat, social, clusters, words, fem, mesh, roads, stencil, circuit, program, pruned, layer)
}


def _popularity(rng: np.random.Generator, count: int, skew: float, ordered: float) -> np.ndarray:
    """Return log-normal probabilities, which `ordered` takes from shuffled (0) to descending (1)."""
    draws = np.sort(rng.standard_normal(count))[::-1]
    odds = np.exp(skew * (draws - draws[0]))
    return (odds / odds.sum())[np.argsort(rng.standard_normal(count) * (1 - ordered) - draws * ordered)]


def _numbers(rng: np.random.Generator, nodes: int, shuffle: float) -> np.ndarray:
    """Return a number for each node: its own, except that a share of them is shuffled."""
    numbers = np.arange(nodes)
    moved = np.flatnonzero(rng.random(nodes) < shuffle) if _share("shuffle", shuffle) else numbers[:0]
    numbers[moved] = rng.permutation(moved)
    return numbers


def _graph(start: np.ndarray, end: np.ndarray, numbers: np.ndarray) -> sp.csr_array:
    """Return the adjacency matrix of undirected edges, between nodes that are given these numbers."""
    return _ones(numbers[np.append(start, end)], numbers[np.append(end, start)], (len(numbers), len(numbers)))


def _ones(row: np.ndarray, col: np.ndarray, shape: tuple[int, int]) -> sp.csr_array:
    return sp.csr_array((np.ones(len(row), bool), (row, col)), shape=shape)


def _share(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise InputError(f"{name} must be 0 to 1, got {value}")
    return value


def _line(side: int) -> sp.csr_array:
    """Return the pattern of a chain of points, each coupled to itself and its neighbours."""
    return sum(sp.eye_array(side, k=k, dtype=np.float32, format="csr") for k in (-1, 0, 1))


def _limited(entries: int) -> int:
    if entries > _MAX_ENTRIES:
        raise InputError(f"generators stop at {_MAX_ENTRIES:,} entries, and this matrix would have more")
    return entries
