"""Half of a symmetric matrix: right on any number of threads, and for values that are not symmetric."""

from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
from support import assert_product, generator_for, logged, random_matrix, workload_of

import autosparse as asp
from autosparse.backends.cpu import layout
from autosparse.backends.cpu.backend import BACKEND
from autosparse.backends.cpu.values import pack_values
from autosparse.backends.defaults import with_defaults
from autosparse.matrix.symmetry import looks_symmetric, mirror_entries
from autosparse.measure.checks import Check


def symmetric(rng, side=203, nnz=1500, dtype="float64"):
    """Unsorted, with duplicates, empty rows and a long row."""
    half = random_matrix(rng, side, side, nnz, dtype)
    (row, col), order = half.coords, np.arange(2 * nnz).reshape(2, -1).T.ravel()
    coords = np.concatenate([row, col])[order], np.concatenate([col, row])[order]
    return asp.SparseTensor.from_coo(coords, np.repeat(half.values, 2), shape=half.shape)


@pytest.mark.parametrize("block_size", [1, 2, 3, 5, 6, 16])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_with_and_without_symmetric_values(block_size, dtype):
    rng = generator_for(block_size, dtype)
    A = symmetric(rng, dtype=dtype)
    config = {"format": "sbsr", "block_size": block_size, "threads": 3, "chunks": 1}
    config |= {"vector_bits": int(rng.choice([0, 256, 512])), "unroll": int(rng.choice([1, 2]))}
    one_changed = A.values.copy()
    one_changed[np.argmax(np.subtract(*A.coords) == 17)] += 1
    for values in (A.values, one_changed, rng.uniform(-1, 1, A.nnz), np.round(4 * A.values)):
        B, x = A.with_values(values.astype(dtype)), rng.uniform(-1, 1, A.shape[1]).astype(dtype)
        with mock.patch.object(layout, "_CHUNK_ENTRIES", 300):
            kernel = asp.compile("spmv", B, config=config, threads=3)
        assert_product(y := kernel(x), B, x)
        assert all(np.array_equal(kernel(x), y) for _ in range(20))
    for place in (0, 40, 64, 101, -1):
        special = x.copy()
        special[place] = np.inf
        assert_product(kernel(special), B, special)


def test_padding_that_meets_inf_only_in_a_transpose():
    A = asp.SparseTensor.from_coo(([0, 2], [2, 0]), [2.0, 2.0], shape=(4, 4))
    kernel = asp.compile("spmv", A, config={"format": "sbsr", "block_size": 2, "chunks": 1}, threads=1)
    assert kernel(np.array([1.0, 1, 1, np.inf])).tolist() == [2, 0, 2, 0]


def test_it_stores_about_half_and_all_again_for_other_values():
    A = asp.load("gen:fem:side=10,block=3")
    S = A.to_scipy()
    S.data[:] = np.random.default_rng(0).uniform(1, 2, S.nnz)
    A, other = asp.SparseTensor(sp.csr_array(S + S.T)), asp.SparseTensor(S)
    workload = workload_of(A, threads=2)
    kernel = BACKEND.build(workload, with_defaults({"format": "sbsr", "chunks": 1}, workload))
    half, whole = (max(map(len, pack_values(kernel, each.stored).values())) for each in (A, other))
    assert half < 0.6 * A.nnz and whole == 2 * half


def test_mirror_images():
    rng = np.random.default_rng(1)
    A = symmetric(rng)
    (row, col), mirrors = A.coords, mirror_entries(A.pattern)
    assert (row[mirrors] == col).all() and (mirrors[mirrors] == np.arange(A.nnz)).all()
    assert looks_symmetric(A.pattern, A.values) and not looks_symmetric(A.pattern, rng.random(A.nnz))
    assert mirror_entries(random_matrix(rng, 50, 50, 200).pattern) is None


def test_a_search_tries_it_on_symmetric_values(tmp_path):
    S = asp.load("gen:fem:side=14,block=3").to_scipy()
    S.data[:] = np.random.default_rng(2).uniform(1, 2, S.nnz)
    A = asp.SparseTensor(sp.csr_array(S + S.T))
    values = Check(workload_of(A), seed=0).values
    assert np.array_equal(values, values[mirror_entries(A.pattern)]) and len(np.unique(values)) > 1
    asp.tune("spmv", A, trials=5, db=(db := tmp_path / "log.db"))
    assert ("sbsr", "ok") in [(row["format"], row["status"]) for row in logged(db, "trials")]
    assert asp.best("spmv", A, db=db).params == {"value traits": "symmetric"}
    assert asp.best("spmv", asp.SparseTensor(S), db=db) is not None
