"""Orders of the rows: each is a permutation, and finds the structure that it is meant for."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from support import assert_product, matrices, workload_of

import autosparse as asp
from autosparse.backends.cpu.backend import BACKEND
from autosparse.backends.defaults import with_defaults
from autosparse.formats.orders import REORDERINGS, community_order


@pytest.mark.parametrize("name", REORDERINGS)
@given(A=matrices().filter(lambda A: A.nnz))
def test_every_row_comes_once(name, A):
    assert sorted(REORDERINGS[name](A.pattern)) == list(range(A.shape[0]))


def test_planted_communities_come_together():
    rng, nodes, size = np.random.default_rng(0), 6400, 100
    row = np.repeat(np.arange(nodes), 20)
    col = row // size * size + rng.integers(size, size=len(row))
    col[::10] = rng.integers(nodes, size=len(row) // 10)
    name = rng.permutation(nodes)
    A = asp.SparseTensor.from_coo((name[row], name[col]), shape=(nodes, nodes))
    community = np.argsort(name)[community_order(A.pattern)] // size
    assert np.mean(community[1:] == community[:-1]) > 0.85


@pytest.mark.parametrize("name", REORDERINGS)
@pytest.mark.parametrize(("format", "offset"), [("bsr", 0), ("ubsr", 1)])
def test_blocks_move_whole(name, format, offset):
    rng = np.random.default_rng(0)
    nodes, shuffle = asp.load("gen:fem:side=6,block=1").to_scipy(), rng.permutation(216)
    S = sp.block_diag([sp.eye_array(offset), sp.kron(nodes[shuffle][:, shuffle], rng.random((3, 3)))], "csr")
    A, X = asp.SparseTensor(S), rng.random((S.shape[1], 8))
    config = {"format": format, "block_rows": 3, "block_cols": 3, "order": name}
    workload = workload_of(A, 8)
    layout = BACKEND.pack(workload, BACKEND.plan(workload, with_defaults(config, workload)))
    assert len(layout.entries) < 1.01 * A.nnz and (np.diff(layout.rows) < 0).any()
    assert_product(asp.compile("spmm", A, width=8, config=config)(X), A, X)


def test_many_rows_that_are_empty_or_alike():
    A = asp.SparseTensor.from_coo((np.arange(100_000), np.zeros(100_000, int)), shape=(200_000, 3))
    assert len(np.unique(community_order(A.pattern))) == A.shape[0]
