"""Orders of the rows: each is a permutation, and finds the structure that it is meant for."""

import numpy as np
import pytest
from hypothesis import given
from support import matrices

import autosparse as asp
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


def test_many_rows_that_are_empty_or_alike():
    A = asp.SparseTensor.from_coo((np.arange(100_000), np.zeros(100_000, int)), shape=(200_000, 3))
    assert len(np.unique(community_order(A.pattern))) == A.shape[0]
