"""The sparse times sparse product, against dense NumPy and SciPy."""

import gc
import json
import weakref

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import random_matrix, run_cli

import autosparse as asp
from autosparse.api import products
from autosparse.backends.cpu.routines import spgemm

CONFIGS = [
    {
        "accumulator": "dense",
        "compress": False,
        "merge_up_to": 70,
        "threads": 2,
        "chunks": 3,
        "split": "work",
    },
    {"accumulator": "dense", "compress": True, "block_width": 1, "merge_up_to": 0, "threads": 1},
    {"accumulator": "dense", "compress": True, "block_width": 8, "threads": 2, "split": "rows"},
    {"accumulator": "hash", "merge_up_to": 0, "threads": 2},
    {"accumulator": "merge", "threads": 2},
]
IDS = ["dense", "compressed", "blocks", "hash", "merge"]


def dense(A):
    return A.to_scipy().toarray()


def assert_product(C, A, B):
    """Sorted, with an entry wherever two meet."""
    meetings = A.with_values(None).to_scipy() @ B.with_values(None).to_scipy()
    meetings.sort_indices()
    assert C.shape == meetings.shape
    np.testing.assert_array_equal(C.coords, meetings.tocoo().coords)
    expected = dense(A.astype("float64")) @ dense(B.astype("float64"))
    np.testing.assert_allclose(dense(C), expected, atol=1e-11)


@st.composite
def factors(draw):
    """Rows of the result run from empty to thousands long, across several scans of the bitmap."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    m, k, n = draw(st.integers(0, 40)), draw(st.integers(0, 40)), draw(st.sampled_from([0, 1, 7, 70, 13000]))
    A = random_matrix(rng, m, k, draw(st.sampled_from([0, 20, 300])), "float64")
    return A, random_matrix(rng, k, n, draw(st.sampled_from([0, 30, 200, 600, 5000])), "float64")


@pytest.mark.parametrize("config", CONFIGS, ids=IDS)
@given(factors())
def test_every_accumulator_gives_the_product_and_then_that_of_new_values(config, pair):
    A, B = pair
    C = asp.compile("spgemm", A, B=B, config=config)(B)
    assert_product(C, A, B)
    A, B = A.with_values(A.values + 1), B.with_values(B.values * 3)
    again = asp.compile("spgemm", A, B=B, config=config)(B)
    assert again.pattern is C.pattern
    assert_product(again, A, B)


@pytest.mark.parametrize("source", ["stencil:side=20", "rmat:scale=9", "layer:rows=90,cols=200,sparsity=0.6"])
def test_the_default_on_structured_matrices(source):
    A = asp.load(f"gen:{source}").astype("float64")
    assert_product(A @ A.T, A, A.T)
    assert_product(asp.spgemm(A.T, A), A.T, A)
    assert_product(A.T.to_scipy() @ A, A.T, A)
    assert_product(A @ A.T.to_scipy().tocoo(), A, A.T)


@pytest.mark.parametrize("target", ["cpu", "x86-64-v3"])
def test_threads_place_many_shares_and_a_kept_pattern_gives_the_same_bits(target):
    A = asp.load("gen:rmat:scale=11")
    A = A.with_values(np.random.default_rng(4).normal(size=A.nnz))
    kernel = asp.compile("spgemm", A, threads=4, target=target, config={"merge_up_to": 256, "threads": 4})
    first = kernel(A)
    assert_product(first, A, A)
    np.testing.assert_array_equal(kernel(A).values, first.values)


@pytest.mark.parametrize("config", [CONFIGS[0], CONFIGS[1], CONFIGS[4]])
def test_entries_are_counted_where_there_is_no_room_for_their_bound(config, monkeypatch):
    rng = np.random.default_rng(5)
    A, B = random_matrix(rng, 40, 30, 300, "float64"), random_matrix(rng, 30, 9000, 900, "float64")
    entries = (A.with_values(None).to_scipy() @ B.with_values(None).to_scipy()).nnz
    kernel = asp.compile("spgemm", A, B=B, config=config)
    monkeypatch.setattr(spgemm, "_SURELY_FITS", 0)
    monkeypatch.setattr(spgemm, "available_memory", lambda: 12 * entries - 1)
    with pytest.raises(asp.InputError, match=f"{entries:,} entries"):
        kernel(B)
    monkeypatch.setattr(spgemm, "available_memory", lambda: 12 * entries)
    assert_product(kernel(B), A, B)


def test_infinities_reach_only_their_own_entries_through_blocks():
    A = asp.SparseTensor(np.array([[np.inf, 1.0], [0.0, 2.0]]))
    B = asp.SparseTensor(np.array([[1.0, 0.0, 0.0], [0.0, 3.0, np.nan]]))
    C = asp.compile("spgemm", A, B=B, config=CONFIGS[2])(B)
    np.testing.assert_array_equal(C.values, [np.inf, 3, np.nan, 6, np.nan])


@pytest.mark.parametrize(
    ("left", "right"),
    [("bool", "bool"), ("int8", "uint8"), ("complex128", "float32"), ("float16", "float16")],
)
def test_dtypes_promote_as_in_numpy(left, right):
    a, b = np.random.default_rng(0).integers(0, 2, (2, 9, 9))
    a, b = (a * (1 + 2j) if left == "complex128" else a).astype(left), b.astype(right)
    C = asp.spgemm(a, b)
    assert C.dtype == (a @ b).dtype
    np.testing.assert_array_equal(C.values, (a @ b)[C.coords])
    assert C.nnz == np.count_nonzero(a @ b)


def test_a_matrix_without_values_takes_the_dtype_of_the_other():
    A = asp.SparseTensor(np.array([[2, 3], [0, 4]]))
    C = A.with_values(None) @ A
    assert (C.dtype, C.values.tolist()) == (A.dtype, [2, 7, 4])


def test_a_very_wide_matrix_needs_no_array_as_wide():
    A = asp.SparseTensor(np.array([[1.0, 2.0]]))
    B = asp.SparseTensor.from_coo(
        ([0, 1, 1], [2**31 - 2, 5, 2**31 - 2]), [1.0, 2.0, 3.0], shape=(2, 2**31 - 1)
    )
    for C in (A @ B, asp.compile("spgemm", A, B=B, config={"accumulator": "dense"})(B)):
        assert (C.coords[1].tolist(), C.values.tolist()) == ([5, 2**31 - 2], [4, 7])


def test_scipy_arrays_go_in_unsorted_and_come_out_without_zeros():
    a = sp.csr_array(([1.0, -1.0, 2.0], [1, 0, 0], [0, 2, 3]), shape=(2, 2))
    b = sp.csr_array(([3.0, 1.0, 3.0], [1, 0, 1], [0, 2, 3]), shape=(2, 2))
    data, indices, indptr = products.multiply_csr(a, b)
    assert (data.tolist(), indices.tolist(), indptr.tolist()) == ([-1, 2, 6], [0, 0, 1], [0, 1, 3])
    b.indices[0] = 2
    with pytest.raises(asp.InputError, match="outside"):
        products.multiply_csr(a, b)


def test_results_that_are_too_large_are_refused(monkeypatch):
    column = asp.SparseTensor(np.ones((1_000_000, 1)))
    with pytest.raises(asp.InputError, match="over the limit of 2,147,483,647 entries"):
        column @ column.T
    monkeypatch.setattr(spgemm, "available_memory", lambda: 1 << 30)
    column = asp.SparseTensor(np.ones((20_000, 1)))
    with pytest.raises(asp.InputError, match=r"400,000,000 entries, which take 4\.5 GiB"):
        column @ column.T
    array = asp.csr_array(column.to_scipy())
    with pytest.raises(MemoryError, match="400,000,000 entries"):
        array @ array.T


def test_bad_operands_are_named(stand_in):
    A = asp.SparseTensor(np.ones((2, 3)))
    with pytest.raises(asp.InputError, match=r"got \(2, 3\) and \(2, 3\)"):
        A @ A
    with pytest.raises(asp.InputError, match="B must have one number for each entry"):
        A @ A.T.with_values(np.ones((6, 2)))
    with pytest.raises(asp.InputError, match="spgemm runs only on the CPU"):
        asp.compile("spgemm", A, target="cuda")


def test_a_pattern_is_kept_only_while_its_factors_live_and_there_is_room(monkeypatch):
    A, B, other = (asp.SparseTensor(np.ones((3, 3))) for _ in range(3))
    kept = weakref.ref((A @ B).pattern)
    gc.collect()
    assert (A @ B).pattern is kept()
    del B
    gc.collect()
    assert kept() is None
    kept = weakref.ref((A @ A).pattern)
    monkeypatch.setattr(products, "_allowed_bytes", lambda: 60)
    A @ other
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize(
    ("dtype", "config"),
    [(torch.float64, None), (torch.complex128, None), *[(torch.float64, c) for c in CONFIGS[3:]]],
)
def test_gradients_of_both_sets_of_values(dtype, config):
    rng = np.random.default_rng(1)
    A, B = random_matrix(rng, 5, 4, 12), random_matrix(rng, 4, 6, 10)
    torch.manual_seed(0)
    values = [torch.randn(M.nnz, dtype=dtype, requires_grad=True) for M in (A, B)]

    def product(a, b):
        left, right = A.with_values(a * 1), B.with_values(b * 1)
        return (asp.compile("spgemm", left, B=right, config=config)(right) if config else left @ right).values

    assert torch.autograd.gradcheck(product, values)
    assert torch.autograd.gradgradcheck(product, values, fast_mode=True)


def test_a_gradient_passes_a_square_a_constant_factor_and_a_compiler():
    A = random_matrix(np.random.default_rng(2), 6, 6, 14, "float64")
    values = torch.tensor(A.values, requires_grad=True)

    def loss(values):
        W = A.with_values(values * 1)
        return ((W @ W @ A) @ torch.arange(6.0, dtype=torch.float64)).sum()

    W = torch.zeros(6, 6, dtype=torch.float64).index_put(tuple(map(torch.tensor, A.coords)), values, True)
    [expected] = torch.autograd.grad(
        (W @ W @ torch.tensor(dense(A)) @ torch.arange(6.0).double()).sum(), values
    )
    for function in (loss, torch.compile(loss, backend="aot_eager")):
        torch.testing.assert_close(torch.autograd.grad(function(values), values)[0], expected)


def test_tuning_logs_a_winner_for_each_second_matrix():
    source = "gen:rmat:scale=7"
    A = asp.load(source).astype("float64")
    B = random_matrix(np.random.default_rng(3), A.shape[1], 50, 300, "float64")
    space = {"formats": ["csr"], "knobs": {"accumulator": ["dense", "hash", "merge"]}}
    kernel = asp.tune("spgemm", A, B=B, trials=3, space=space)
    assert_product(kernel(B), A, B)
    assert [trial.status for trial in asp.trials(A, op="spgemm")] == ["ok"] * 3
    assert asp.best("spgemm", A, B=B).config == kernel.config
    assert asp.best("spgemm", A) is None
    done = run_cli("tune", source, "--op", "spgemm", "--param", "B=A.T", "--dtype", "float64", "--trials", 2)
    assert done.returncode == 0, done.stderr
    assert asp.compile("spgemm", A, B=A.T).origin == "measured"
    assert len(json.loads(run_cli("best", source, "--op", "spgemm", "--json").stdout)) == 2
