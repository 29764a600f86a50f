"""A stream of small graphs, each of which is used once."""

import time

import numpy as np
import pytest
from cases import CASES, assert_result, call
from hypothesis import given
from support import assert_product, matrices, random_matrix

import autosparse as asp
from autosparse.backends.cpu.modules import load_pool
from autosparse.dispatch.sorting import sort_entries
from autosparse.matrix.pattern import sort_with_scipy


@given(matrices())
def test_the_counting_sort_agrees_with_scipy(A):
    asp.compile("spmv", np.eye(2))  # loads the compiler, without which SciPy sorts
    ours, theirs = (sort(A.shape, *map(np.array, A.coords)) for sort in (sort_entries, sort_with_scipy))
    np.testing.assert_array_equal(ours[0], theirs[0])
    np.testing.assert_array_equal(ours[1], theirs[1])
    places = np.arange(A.nnz) if ours[2] is None else ours[2]
    np.testing.assert_array_equal(places, np.lexsort(A.coords[::-1]))


@pytest.mark.parametrize("op", ["spmm", "gspmm", "sddmm", "softmax", "attention", "segment_sum"])
def test_later_graphs_compile_nothing(op, monkeypatch):
    load_pool()  # before which SciPy sorts, so that the second graph would compile the sorting kernel
    case, rng = next(case for case in CASES if case.op == op), np.random.default_rng(0)
    for number, shape in enumerate([(300, 200, 900), (20, 777, 4000), (5000, 31, 800), (90, 90, 900)]):
        A = random_matrix(rng, *shape)
        A = case.tensor(asp.SparseTensor(A.to_scipy()) if number == 2 else A, rng, "float32")
        operands = case.operands(A, rng, "float32")
        assert_result(call(case, A, operands), case, A, operands)
        if number == 0:
            monkeypatch.setattr("autosparse.runtime.service.run", None)


def test_a_graph_that_the_log_cannot_hold_runs_no_query(monkeypatch):
    rng = np.random.default_rng(0)
    tuned, X = random_matrix(rng, 30, 30, 100), np.ones((30, 8), np.float32)
    asp.tune("spmm", tuned, width=8, trials=1)
    time.sleep(0.1)  # a file that has only just changed is not trusted to stay as it is
    assert asp.compile("spmm", tuned, width=8, expected_calls=1).origin == "measured"
    monkeypatch.setattr("autosparse.records.queries.reading", None)
    other = random_matrix(rng, 30, 30, 101)
    assert_product(other @ X, other, X)
