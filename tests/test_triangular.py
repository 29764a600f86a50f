"""The triangular solve, against LAPACK's on the dense matrix."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import random_matrix, run_cli

import autosparse as asp

CONFIGS = {
    "serial": {"schedule": "serial", "threads": 3},
    "levels": {"schedule": "levels", "level_rows": 0, "threads": 1},
    "windows": {"schedule": "levels", "level_rows": 7, "threads": 1},
}


def dominant(rng, size, nnz, dtype="float64"):
    """Both triangles, unsorted and with duplicates, also on the diagonal."""
    A, diagonal = random_matrix(rng, size, size, nnz, "float64"), np.arange(size)
    coords = [np.concatenate([axis, diagonal]) for axis in A.coords]
    values = np.concatenate([A.values / (1 + nnz // 4), rng.uniform(2, 3, size)])
    values = values * (0.6 + 0.8j) if "complex" in dtype else values
    return asp.SparseTensor.from_coo(coords, values.astype(dtype), shape=A.shape)


def reference(A, b, **options):
    columns = b.reshape(len(b), b.size // max(len(b), 1))
    return scipy.linalg.solve_triangular(A.to_scipy().toarray(), columns, **options).reshape(b.shape)


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@given(
    st.integers(0, 2**16),
    st.integers(0, 90),
    st.sampled_from([0, 40, 900]),
    st.sampled_from([(), (), (0,), (1,), (3,), (2, 4), (77,)]),
    st.sampled_from([(True, False), (False, False), (False, True)]),
)
def test_every_schedule_solves(config, seed, size, nnz, features, triangle):
    rng, options = np.random.default_rng(seed), dict(zip(("lower", "unit_diagonal"), triangle, strict=True))
    A, b = dominant(rng, size, nnz), rng.normal(size=(size, *features))
    kernel = asp.compile("solve_triangular", A, width=77, threads=3, config=config, **options)
    np.testing.assert_allclose(kernel(b), reference(A, b, **options), atol=1e-13)


@pytest.mark.parametrize("features", [(), (20,)])
def test_threads_share_wide_levels_however_many_call_at_once(features):
    rng, size = np.random.default_rng(0), 30_000
    chain = sp.diags_array(np.arange(size - 1) < 50, offsets=-1, dtype=float)  # narrow levels too
    L = (
        sp.tril(sp.random_array((size, size), density=6 / size, rng=rng), -1) / 10
        + chain
        + 2 * sp.eye_array(size)
    )
    b, config = rng.normal(size=(size, *features)), {"schedule": "levels", "level_rows": 0, "threads": 5}
    kernel = asp.compile("solve_triangular", L, threads=5, config=config)
    with ThreadPoolExecutor(3) as pool:
        for x in pool.map(kernel, [b] * 12):
            np.testing.assert_allclose(L @ x, b, atol=1e-12)


@pytest.mark.parametrize(
    ("values", "vector", "result"),
    [("float32", "float32", "float32"), ("complex128", "float32", "complex128"), ("float16",) * 3],
)
def test_dtypes(values, vector, result):
    rng = np.random.default_rng(1)
    A = dominant(rng, 20, 80, values)
    for b in (rng.normal(size=shape).astype(vector) for shape in (20, (20, 5))):
        x = asp.solve_triangular(A, b)
        assert x.dtype == result
        np.testing.assert_allclose(x, reference(A, b, lower=True), atol=8 * np.finfo(result).eps)


@pytest.mark.parametrize("lower", [True, False])
def test_long_rows_are_summed_in_batches(lower):
    rng = np.random.default_rng(3)
    A, b = dominant(rng, 60, 3000), rng.normal(size=60)
    assert asp.compile("solve_triangular", A, config="default").config["unroll"] > 1
    np.testing.assert_allclose(asp.solve_triangular(A, b, lower), reference(A, b, lower=lower), atol=1e-13)


def test_integers_new_values_and_out():
    A, b = asp.SparseTensor(sp.csr_array([[2, 0], [1, 4]])), np.array([1.0, 2.5])
    assert asp.solve_triangular(A, [1, 1]).tolist() == [0.5, 0.125]
    assert asp.solve_triangular(A.with_values(None), b).tolist() == [1, 1.5]
    assert asp.solve_triangular(A.T, torch.tensor(b), lower=False).tolist() == [0.1875, 0.625]
    assert asp.solve_triangular(A, b, out=b) is b
    assert b.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_an_infinity_reaches_only_the_rows_that_depend_on_it(config):
    A = asp.SparseTensor(np.array([[1.0, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1]]))
    x = asp.compile("solve_triangular", A, config=config)(np.array([np.inf, 1, 1, 3]))
    assert x.tolist() == [np.inf, 1, -np.inf, 2]


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.parametrize("lower", [True, False])
def test_a_zero_or_missing_diagonal_is_named(config, lower):
    A = asp.SparseTensor.from_coo(
        ([0, 1, 1, 2, 3], [0, 1, 1, 1, 3]), [1.0, 2.0, -2.0, 1.0, 1.0], shape=(4, 4)
    )
    options = {"config": config, "lower": lower}
    with pytest.raises(asp.InputError, match="zero in row 1, and zero or missing in 1 more"):
        asp.compile("solve_triangular", A, **options)(np.ones(4))
    with pytest.raises(asp.InputError, match=r"missing in row 2\. .*unit_diagonal=True"):
        asp.compile("solve_triangular", A.with_values(np.ones(5)), **options)(np.ones(4))


@pytest.mark.parametrize("tiny", [np.float32(1e-39), np.float64(1e-310), np.complex128(1e-310)])
def test_a_diagonal_whose_reciprocal_overflows_is_refused(tiny):
    with pytest.raises(asp.InputError, match=f"too small to invert in {tiny.dtype}"):
        asp.solve_triangular(np.diag([tiny, tiny]), np.array([tiny, tiny]))


def test_bad_arguments_are_named(stand_in):
    A = asp.SparseTensor(np.eye(2))
    for call, cause in [
        (lambda: asp.solve_triangular(np.ones((2, 3)), np.ones(2)), r"square .* \(2, 3\)"),
        (lambda: asp.solve_triangular(A, np.ones(3)), r"b must have shape \(2, ...\)"),
        (lambda: asp.solve_triangular(A, np.ones(2), "upper"), "lower must be True or False"),
        (lambda: asp.compile("solve_triangular", A, target="cuda"), "runs only on the CPU"),
    ]:
        with pytest.raises(asp.AutosparseError, match=cause):
            call()


@pytest.mark.parametrize(
    ("dtype", "features", "options"),
    [
        ("float64", (), {}),
        ("float64", (3,), {"lower": False, "unit_diagonal": True}),
        ("complex128", (3,), {}),
    ],
)
def test_gradients(dtype, features, options):
    A = dominant(np.random.default_rng(2), 5, 12, dtype)
    values = torch.tensor(A.values, requires_grad=True)
    b = torch.randn(5, *features, dtype=torch.float64, generator=torch.manual_seed(0), requires_grad=True)

    def solve(values, b):
        return asp.solve_triangular(A.with_values(values * 1), b, **options)

    assert torch.autograd.gradcheck(solve, (values, b))
    assert torch.autograd.gradgradcheck(solve, (values, b), fast_mode=True)
    assert torch.autograd.gradcheck(lambda b: asp.solve_triangular(A, b, **options), (b,))


def test_tuning_serves_the_function_and_the_command_line():
    source = "gen:stencil:side=30"
    A = asp.load(source).with_values(None)
    kernel, b = asp.tune("solve_triangular", A, lower=False, trials=3), np.eye(900, dtype="float32")[3]
    np.testing.assert_allclose(asp.solve_triangular(A, b, lower=False), reference(A, b, lower=False))
    assert [trial.status for trial in asp.trials(A, op="solve_triangular")] == ["ok"] * 3
    assert asp.best("solve_triangular", A, lower=False).config == kernel.config
    assert asp.best("solve_triangular", A) is None
    done = run_cli("tune", source, "--op", "solve_triangular", "--width", 8, "--trials", 2)
    assert done.returncode == 0, done.stderr
    assert asp.compile("solve_triangular", A, width=8).origin == "measured"
    assert len(json.loads(run_cli("best", source, "--op", "solve_triangular", "--json").stdout)) == 2
