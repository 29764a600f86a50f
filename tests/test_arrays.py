import copy
import os
import pickle
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csgraph, linalg
from support import log_trials, workload_of

import autosparse as asp
from autosparse.hardware.devices import host_cpu
from autosparse.scipy import live_matrix
from autosparse.scipy.live_pattern import product_signature

pytestmark = [
    pytest.mark.usefixtures("kernels_for_any_size"),
    pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning"),
]

RNG = np.random.default_rng(0)
TALL = sp.random_array((60, 40), density=0.2, rng=0, format="csr")
CLASSES = [asp.csr_array, asp.csc_array]


@pytest.fixture(autouse=True)
def early_snapshots(monkeypatch):
    monkeypatch.setattr(live_matrix, "CALLS_BEFORE_SNAPSHOT", 2)
    monkeypatch.setattr(live_matrix, "QUIET_CALLS", 2)


def is_on_snapshot(A):
    return A._live._loan.snapshot is not None


def assert_products(A, dense):
    """Multiply often enough to take a snapshot, without handing out an array."""
    x, y = RNG.random(A.shape[1]), RNG.random(A.shape[0])
    for _ in range(2):
        np.testing.assert_allclose(A @ x, dense @ x, atol=1e-12)
        np.testing.assert_allclose(y @ A, y @ dense, atol=1e-12)
        np.testing.assert_allclose(A.T @ y, y @ dense, atol=1e-12)


@pytest.mark.parametrize("cls", CLASSES)
def test_products_never_reach_scipys_loops(cls, monkeypatch):
    A, dense = cls(TALL, copy=True), TALL.toarray()
    for name in ("_matmul_vector", "_matmul_multivector"):
        monkeypatch.setattr(cls.__bases__[1], name, None)
    for _ in range(2):
        for features in [(), (1,), (5,)]:
            X, Y = RNG.random((40, *features)), RNG.random((*features, 60))
            np.testing.assert_allclose(A @ X, dense @ X, strict=True)
            np.testing.assert_allclose(A.dot(np.asfortranarray(X)), dense @ X, strict=True)
            np.testing.assert_allclose(Y @ A, Y @ dense, strict=True)
    assert is_on_snapshot(A)


@pytest.mark.parametrize(
    ("values", "operand"),
    [
        ("f4", "f4"),
        ("f4", "f8"),
        ("i8", "f4"),
        ("?", "f8"),
        ("c16", "f8"),
        ("g", "f8"),
        ("i1", "i1"),
        ("?", "?"),
    ],
)
def test_dtypes_are_scipys(values, operand):
    S, x = (TALL * 100).astype(values), (RNG.random(40) * 100).astype(operand)
    A = asp.csr_array(S, copy=True)
    for _ in range(3):
        np.testing.assert_allclose(A @ x, S @ x, rtol=1e-5, strict=True)


def test_derived_arrays_stay_in_the_class():
    A = asp.csr_array(TALL)
    for derived in (A[:5], A[:, [3, 1]], A[[1, 2]], 2 * A, A / 2, -A, A + A, A.astype("f4"), A.copy(), A.T.T):
        assert type(derived) is asp.csr_array
    assert type(A.T) is type(A.tocsc()) is type(A.transpose(copy=True)) is asp.csc_array
    assert type(A.T.tocsr()) is type(A @ A.T) is asp.csr_array
    assert (asp.csr_array(asp.SparseTensor(TALL)) != TALL).nnz == 0


@pytest.mark.parametrize("index", ["i4", "i8"])
@pytest.mark.parametrize("left", ["csr", "csc"])
@pytest.mark.parametrize("right", ["csr", "csc", "coo"])
def test_sparse_products_are_scipys(left, right, index, monkeypatch):
    signs = (TALL * 4).floor().astype("f4") - 2 * TALL.sign()  # whose products often cancel
    S, T = signs.asformat(left), signs.T.asformat(right)
    S.indices, S.indptr = S.indices.astype(index), S.indptr.astype(index)
    expected, A = S @ T, getattr(asp, f"{left}_array")(S)
    monkeypatch.setattr(type(S), "_matmul_sparse", None)
    for product, cls in [(A @ T, type(A)), (S @ type(A)(T), type(S))]:
        assert (type(product), product.dtype, product.nnz) == (cls, expected.dtype, expected.nnz)
        assert product.indices.dtype == product.indptr.dtype == expected.indices.dtype
        assert product.toarray().tolist() == expected.toarray().tolist()
        product.data *= 2


@pytest.mark.parametrize("features", [(), (3,), (20,)])
def test_scattered_columns_are_prefetched(features):
    S = sp.random_array((50, 600_000), density=1e-4, rng=0, format="csr")
    A, X, Y = asp.csr_array(S), RNG.random((600_000, *features)), RNG.random((50, *features))
    np.testing.assert_allclose(A @ X, S @ X)
    np.testing.assert_allclose((A.T @ Y)[S.indices], (S.T @ Y)[S.indices])


def set_data(A):
    A.data = A.data[::-1] + 1


EDITS = {
    "scale": lambda A: A.data.__imul__(2),
    "scale the transpose": lambda A: A.T.__imul__(3),
    "new data": set_data,
    "new data in the transpose": lambda A: set_data(A.T),
    "setdiag": lambda A: A.setdiag(7),
    "assign": lambda A: A.__setitem__((3, 5), 5),
    "drop": lambda A: (A.data[::3].fill(0), A.eliminate_zeros()),
    "move": lambda A: A.indices[:9].fill(2),
    "sort": lambda A: (setattr(A, "has_sorted_indices", False), A.sort_indices()),
    "resize": lambda A: A.resize(A.shape[0] + 1, A.shape[1] + 2),
    "through vars": lambda A: vars(A)["data"].fill(0.5),
    "through a plain array": lambda A: getattr(sp, f"{A.format}_array")(A).data.__iadd__(1),
    "through a shallow copy": lambda A: copy.copy(A).data.__iadd__(1),
    "read": lambda A: A.diagonal(),
}


@given(st.sampled_from(["csr", "csc"]), st.lists(st.sampled_from(list(EDITS)), max_size=5))
def test_it_follows_every_edit(format, edits):
    S = TALL.asformat(format, copy=True)
    A = getattr(asp, f"{format}_array")(S, copy=True)
    for edit in ["read", *edits]:
        EDITS[edit](A), EDITS[edit](S)
        assert_products(A, S.toarray())
        assert is_on_snapshot(A)


VIEWS = {
    "the array": lambda A: lambda data=A.data: data,
    "a slice": lambda A: lambda part=A.data[5:][::2]: part,
    "its base": lambda A: lambda base=A.data.base: base,
    "a buffer": lambda A: partial(np.asarray, memoryview(A.data)),
    "a weak reference": lambda A: weakref.ref(A.data),
    "a transpose": lambda A: lambda other=A.T: other.data,
    "a COO array": lambda A: partial(getattr, A.tocoo(copy=False), "data"),
}


@pytest.mark.parametrize("take", VIEWS.values(), ids=VIEWS)
def test_it_follows_a_view_that_was_taken_long_before(take):
    A = asp.csr_array(TALL, copy=True)
    view = take(A)
    assert_products(A, TALL.toarray())
    view()[:] = 3
    product = A @ np.ones(40)
    np.testing.assert_allclose(product, A.toarray().sum(axis=1))
    assert not np.allclose(product, TALL.sum(axis=1))


def test_it_shares_its_source_until_that_is_gone():
    S = TALL.copy()
    A = asp.csr_array(S)
    assert_products(A, TALL.toarray())
    S.data *= 2
    assert_products(A, 2 * TALL.toarray())
    assert not is_on_snapshot(A)
    del S
    assert_products(A, 2 * TALL.toarray())
    assert is_on_snapshot(A)


def test_it_follows_memory_that_numpy_does_not_own(tmp_path):
    TALL.data.tofile(file := tmp_path / "data")
    A = asp.csr_array((np.memmap(file, "f8"), TALL.indices.copy(), TALL.indptr.copy()), shape=TALL.shape)
    assert_products(A, TALL.toarray())
    np.memmap(file, "f8")[:] *= 2
    assert_products(A, 2 * TALL.toarray())


@pytest.mark.parametrize("cls", CLASSES)
def test_spoilt_indices(cls):
    A, x = cls(TALL, copy=True), RNG.random(40)
    pointers = A.indptr
    A @ x
    pointers[5] = pointers[2]  # SciPy takes a row that ends before it starts as empty
    np.testing.assert_allclose(A @ x, cls.__bases__[1](A) @ x)
    pointers[-1] += 1
    with pytest.raises(ValueError, match="indptr"):
        A @ x
    A = cls(TALL, copy=True)
    A.indices = A.indices + 10**6
    with pytest.raises(ValueError, match="outside"):
        A @ x


def test_a_width_gets_its_own_kernel_in_the_background(monkeypatch):
    monkeypatch.setattr("autosparse.scipy.live_pattern._LARGE_WORK", 0)
    A, X = asp.csr_array(TALL), RNG.random((60, 11))
    A.T @ X[:, :2], A.T @ X[:, :7], A.T @ X
    call = A._live._pattern._call_for(True, X.shape, X.dtype)
    deadline = time.monotonic() + 60
    while not call._tier.is_final and time.monotonic() < deadline:
        np.testing.assert_allclose(A.T @ X, TALL.T @ X)
        time.sleep(0.01)
    assert call._tier.is_final


def test_a_logged_winner_serves_the_first_product(db):
    journal, configs = log_trials(db, workload_of(asp.SparseTensor(TALL)))
    journal.add_runoff({configs[1]: 1.0}, {})
    A, x = asp.csr_array(TALL, copy=True), RNG.random(40)
    np.testing.assert_allclose(A @ x, TALL @ x)
    tier = A._live._loan.snapshot.structure.dispatcher.tier_for(product_signature((), x.dtype), host_cpu())
    assert tier.kernel.plan.config.format == "bsr"


@pytest.mark.parametrize("cls", CLASSES)
def test_copies_and_pickles(cls):
    A = cls(TALL, copy=True)
    A.note = "kept"
    assert_products(A, TALL.toarray())
    assert b"autosparse." not in pickle.dumps(A)
    for other in (pickle.loads(pickle.dumps(A)), copy.deepcopy(A)):
        assert (type(other), other.note) == (cls, "kept")
        other *= 2
        assert_products(other, 2 * TALL.toarray())
        assert is_on_snapshot(other)
        assert_products(A, TALL.toarray())


def test_threads_share_an_array():
    A, dense = asp.csr_array(TALL, copy=True), TALL.toarray()

    def work(number):
        for _ in range(20):
            assert_products(A, dense)
            A.diagonal()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def in_scipy(A, b):
    return [
        linalg.gmres(A, b, rtol=1e-12)[0],
        linalg.spsolve(A, b),
        linalg.lsqr(A, b, atol=1e-14, btol=1e-14)[0],
        linalg.eigsh(A, 2, v0=b)[0],
        linalg.svds(A, 2, rng=0)[1],
        linalg.expm_multiply(A / 10, b),
        csgraph.dijkstra(abs(A), indices=0),
        sp.block_array([[A, A]]).toarray(),
    ]


def in_scikit_learn(A, b):
    from sklearn import cluster, decomposition, linear_model, metrics, preprocessing

    return [
        decomposition.TruncatedSVD(3, random_state=0).fit(A).singular_values_,
        linear_model.LogisticRegression(tol=1e-10).fit(A, b > 0.5).coef_,
        linear_model.Ridge(tol=1e-12).fit(A, b).coef_,
        cluster.KMeans(2, random_state=0).fit(A).cluster_centers_,
        metrics.pairwise.cosine_similarity(A),
        preprocessing.normalize(A, copy=False) @ b,  # which writes to the values from Cython
    ]


def in_pyamg(A, b):
    import pyamg

    solvers = pyamg.ruge_stuben_solver(A), pyamg.smoothed_aggregation_solver(A)
    return [solver.solve(b, tol=1e-12, accel="cg") for solver in solvers]


def in_networkx(A, b):
    import networkx as nx

    return [list(nx.pagerank(nx.from_scipy_sparse_array(abs(A))).values())]


@pytest.mark.parametrize("calls", [in_scipy, in_scikit_learn, in_pyamg, in_networkx])
def test_other_libraries_take_it(calls):
    S, b = sp.csr_array(TALL.T @ TALL + 9 * sp.eye_array(40)), RNG.random(40)
    A = asp.csr_array(S, copy=True)
    assert_products(A, S.toarray())
    for ours, theirs in zip(calls(A, b), calls(S, b), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-7)


def test_scipys_own_tests_pass(tmp_path):
    """A part of them. tests/swap_in.py says how to run all."""
    modules = ["tests.test_base", "tests.test_csr", "tests.test_csc", "linalg._isolve.tests.test_lsmr"]
    chosen = "(TestCSR or TestCSC or test_cs or LSMR) and not Matrix and not NonCanonical"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "swap_in", "-p", "no:cacheprovider", "-k", chosen]
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    result = subprocess.run(
        [*command, "--pyargs", *(f"scipy.sparse.{module}" for module in modules)],
        env=os.environ | {"PYTHONPATH": path},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
