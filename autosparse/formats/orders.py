"""Orders of the rows that put those with common columns near each other, so that they share a cache."""

import numpy as np
import scipy.sparse as sp

from autosparse.formats.chunks import Segments, in_whole_row_blocks
from autosparse.matrix.integers import ceil_div
from autosparse.matrix.pattern import Pattern, concatenated_ranges

_DIMENSIONS, _ROUNDS = 8, 16  # of the embedding, and of its smoothing


def neighbour_order(pattern: Pattern) -> np.ndarray:
    """Return the rows in reverse Cuthill-McKee order on the graph of rows and columns, which suits meshes."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    rows, nodes = pattern.shape[0], sum(pattern.shape)  # a graph with a node for each row and each column
    by_column = pattern.to_scipy(np.ones(pattern.nnz, bool)).tocsc()
    index = np.int32 if max(nodes, 2 * pattern.nnz) < 2**31 else np.int64
    neighbours: np.ndarray = np.concatenate([pattern.indices, by_column.indices], dtype=index)
    neighbours[: pattern.nnz] += rows
    pointers = np.concatenate([pattern.indptr, by_column.indptr[1:].astype(index) + pattern.nnz])
    del by_column
    graph = sp.csr_array((np.ones(len(neighbours), bool), neighbours, pointers), shape=(nodes, nodes))
    order = reverse_cuthill_mckee(graph, symmetric_mode=True)
    return order[order < rows]


def community_order(pattern: Pattern) -> np.ndarray:
    """Return the rows in an order that keeps communities together, which suits graphs of small diameter.

    Each row starts at a random point, and moves again and again to the mean of the rows that it shares
    columns with. A community's points soon gather, and the leaves of a k-d tree list them together.
    """
    from scipy.spatial import cKDTree

    rows, columns = pattern.shape
    ones = sp.csr_array(
        (np.ones(pattern.nnz, np.float32), pattern.indices, pattern.indptr), shape=pattern.shape
    )
    row_lengths, column_lengths = (
        np.maximum(lengths, 1).astype(np.float32)[:, None]
        for lengths in (pattern.row_lengths, np.bincount(pattern.indices, minlength=columns))
    )
    points = np.random.default_rng(0).standard_normal((rows, _DIMENSIONS), np.float32)
    for _ in range(_ROUNDS):
        points = ones @ (ones.T @ points / column_lengths) / row_lengths
    return cKDTree(points, leafsize=2, compact_nodes=False).indices


REORDERINGS = {"neighbours": neighbour_order, "communities": community_order}


def reordered(rows: Segments, pattern: Pattern, order: str, height: int) -> Segments:
    """Return the rows in this order, moved in row blocks of `height`.

    A row block is judged by its first row, and by one column for each square block of that.
    """
    if height == 1:
        return rows[REORDERINGS[order](pattern)]
    rows = in_whole_row_blocks(rows, np.array([len(rows)]), height)
    counts = ceil_div(rows.length[::height], height)
    places = np.repeat(rows.start[::height], counts) + height * concatenated_ranges(0 * counts, counts)
    indptr = np.concatenate([[0], np.cumsum(counts)], dtype=np.int32)
    row_blocks = REORDERINGS[order](
        Pattern((len(counts), pattern.shape[1]), indptr, pattern.indices[places], None)
    )
    return rows[(row_blocks[:, None] * height + np.arange(height)).ravel()]
