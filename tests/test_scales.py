"""Values that are scales of the rows and columns: found exactly, and never a cause of a wrong answer."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import assert_product, generator_for, logged, random_choices, random_matrix, workload_of

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.backends.defaults import with_defaults
from autosparse.matrix import scales
from autosparse.matrix.scales import find_scales
from autosparse.measure.checks import Check


def normalised(sides, dtype, rng):
    """A graph with unsorted entries, duplicates and empty rows."""
    A = random_matrix(rng, 401, 401, 12_000)
    row, col = A.coords
    roots = np.bincount(row, minlength=401).clip(1).astype(dtype) ** -0.5
    values = {"row": rng.random(401)[row], "column": rng.random(401)[col], "both": roots[row] * roots[col]}
    return A.with_values(values[sides].astype(dtype))


each_kind = pytest.mark.parametrize("sides", ["row", "column", "both"])


@each_kind
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_scales_are_found_unless_one_value_differs(sides, dtype, monkeypatch):
    monkeypatch.setattr(scales, "_BATCH", 1000)
    A = normalised(sides, dtype, generator_for(sides))
    found, (row, col) = find_scales(A.pattern, A.values), A.coords
    assert (found.rows is None, found.columns is None) == (sides == "column", sides == "row")
    by_row, by_column = (np.ones(401, dtype) if each is None else each for each in found)
    assert np.array_equal(by_row[row] * by_column[col], A.values) and workload_of(A).coding == "scaled"
    for entry in np.argsort(row, kind="stable")[[0, 7001, 9002]]:
        values = A.values.copy()
        values[entry] = np.nextafter(values[entry], 2, dtype=dtype)
        assert find_scales(A.pattern, values) is None


def test_a_graph_as_scipy_normalises_it():
    S = asp.load("gen:social").to_scipy().astype(bool).astype(float)
    S = sp.csr_array((S + S.T + sp.eye_array(S.shape[0])).astype(bool).astype(float))
    roots, shares = (sp.diags_array(each) for each in (1 / np.sqrt(S.sum(axis=1)), 1 / S.sum(axis=1)))
    for matrix in (roots @ S @ roots, shares @ S, S @ shares):
        assert workload_of(asp.SparseTensor(matrix)).coding == "scaled"


@each_kind
@pytest.mark.parametrize("format", ["csr", "sell"])
def test_products_with_and_without_the_trait(sides, format):
    rng = generator_for(sides, format)
    dtype = rng.choice(["float32", "float64"])
    A, x = normalised(sides, dtype, rng), rng.uniform(-1, 1, 401).astype(dtype)
    kernel = asp.compile("spmv", A, config=random_choices(rng, format) | {"coding": "scaled"}, threads=3)
    assert kernel.config["coding"] == "scaled"
    assert_product(kernel(x), A, x)
    assert_product(kernel(torch.from_numpy(x)), A, x)
    kernel.serve_functions()
    B = A.with_values(rng.random(A.nnz).astype(dtype))
    for _ in range(12):
        assert_product(B @ x, B, x)
    x[0], x[7], x[-1] = np.inf, np.nan, -np.inf
    assert_product(kernel(x), A, x)


def test_a_sum_that_overflows_before_it_is_scaled():
    A = normalised("row", "float32", np.random.default_rng(0))
    A, x = A.with_values(A.values / 4096), np.full(401, 3e38, "float32")
    result = asp.compile("spmv", A, config={"coding": "scaled"})(x)
    np.testing.assert_allclose(result, A.to_scipy() @ x, rtol=1e-4)
    assert np.isfinite(result).all()


def test_a_search_measures_scales_and_an_export_holds_the_values(tmp_path, db):
    A, x = normalised("both", "float64", np.random.default_rng(0)), np.random.default_rng(1).normal(size=401)
    assert find_scales(A.pattern, Check(workload_of(A), seed=0).values)
    asp.tune("spmv", A, trials=3)
    assert ("scaled", "ok") in [(row["config"].get("coding"), row["status"]) for row in logged(db, "trials")]
    assert asp.best("spmv", A).params == {"value traits": "scaled"}
    request = KernelRequest.of("spmv", A, width=None, dtype=None, format=None, params={})
    (tmp_path / "k.npz").write_bytes(request.export(with_defaults({"format": "sell"}, request.workload)))
    assert_product(asp.load_kernel(tmp_path / "k.npz")(x), A, x)
