import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse import linalg
from support import logged, random_matrix, run_python

import autosparse as asp

pytestmark = pytest.mark.usefixtures("kernels_for_any_size")

RNG = np.random.default_rng(0)
TALL = random_matrix(RNG, 200, 120, 1500, "float64").to_scipy()
SQUARE = sp.csr_array(TALL.T @ TALL + sp.diags_array(np.arange(1.0, 121)))


@pytest.fixture(autouse=True)
def kernels_at_any_size(monkeypatch):
    monkeypatch.setattr("autosparse.scipy.live_matrix.LEAST_WORK", 0)
    monkeypatch.setattr("autosparse.scipy.live_matrix.LEAST_TOTAL_WORK", 0)


def test_cg_eigsh_and_lsqr():
    operator, b = asp.aslinearoperator(SQUARE), RNG.random(120)
    np.testing.assert_allclose(
        linalg.cg(operator, b, rtol=1e-12)[0], np.linalg.solve(SQUARE.toarray(), b), atol=1e-9
    )
    np.testing.assert_allclose(linalg.eigsh(operator, 3, v0=b)[0], np.linalg.eigvalsh(SQUARE.toarray())[-3:])
    solution = linalg.lsqr(asp.aslinearoperator(TALL), TALL @ b, atol=1e-14, btol=1e-14, iter_lim=5000)[0]
    np.testing.assert_allclose(TALL @ solution, TALL @ b, atol=1e-8)


@pytest.mark.parametrize("kind", ["sp.csr_array", "asp.SparseTensor"])
def test_a_shrinking_block_compiles_nothing(kind, tmp_path, monkeypatch):
    """It has its own process and cache, since which kernel serves a width depends on what those hold."""
    sp.save_npz(tmp_path / "square.npz", SQUARE)
    monkeypatch.setenv("AUTOSPARSE_CACHE", str(tmp_path / "cache"))
    run_python(f"""
        import numpy as np, scipy.sparse as sp, autosparse as asp
        from autosparse.runtime import service
        from autosparse.scipy import live_matrix

        live_matrix.LEAST_WORK = live_matrix.LEAST_TOTAL_WORK = 0
        S, start = sp.load_npz({str(tmp_path / "square.npz")!r}), np.random.default_rng(0).random((120, 6))
        operator = asp.aslinearoperator({kind}(S))
        operator @ start, operator @ start[:, :5], operator @ start[:, 0], operator @ start[:, :1]
        service.run = None
        values = sp.linalg.lobpcg(operator, start, tol=1e-6, maxiter=500)[0]
        np.testing.assert_allclose(sorted(values), np.linalg.eigvalsh(S.toarray())[-6:])
    """)


@pytest.mark.parametrize("matrix", [TALL, TALL * (1 + 2j), TALL.astype("float32"), (TALL * 9).astype(int)])
@pytest.mark.parametrize("kind", [sp.csr_array, sp.csc_matrix, sp.coo_array, asp.SparseTensor])
def test_it_acts_as_scipys_own(matrix, kind):
    ours, theirs = asp.aslinearoperator(kind(matrix)), linalg.aslinearoperator(matrix)
    for X in (
        RNG.random(120),
        RNG.random((120, 1)),
        RNG.random((120, 3)) * 1j,
        np.ones((120, 2), matrix.dtype),
    ):
        np.testing.assert_allclose(ours.H @ (ours @ X), theirs.H @ (theirs @ X), rtol=1e-4, atol=1e-3)
        np.testing.assert_allclose(ours.T @ (ours @ X), theirs.T @ (theirs @ X), rtol=1e-4, atol=1e-3)


def test_a_budget_goes_first_to_the_costliest_call(db):
    asp.aslinearoperator(SQUARE, budget=1, block=8)
    assert [(row["op"], row["width"]) for row in logged(db, "workloads")] == [("spmm", 8)]


def in_64_bits(S):
    S.indices, S.indptr = S.indices.astype("int64"), S.indptr.astype("int64")


EDITS = {
    "scale": lambda S: S.data.__imul__(3),
    "new data": lambda S: setattr(S, "data", S.data.astype("float32") + 1),
    "setdiag": lambda S: S.setdiag(7),
    "assign": lambda S: S.__setitem__((3, 119), 5),
    "drop": lambda S: (S.data[::2].fill(0), S.eliminate_zeros()),
    "move": lambda S: S.indices[:50].fill(0),
    "64 bits": in_64_bits,
}


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("kind", [sp.csr_array, sp.csc_matrix, asp.csr_array], ids=["csr", "csc", "ours"])
def test_it_follows_a_scipy_matrix(kind, edit):
    S = kind(TALL, copy=True)
    ours = asp.aslinearoperator(S)
    for _ in range(2):
        for X in (RNG.random(120), RNG.random((120, 3))):
            np.testing.assert_allclose(ours.H @ (ours @ X), S.T @ (S @ X), atol=1e-9)
        edit(S)


def test_it_follows_a_dense_array_and_not_a_tensors_source():
    dense, sparse = np.eye(2), sp.csr_array(np.eye(2))
    operators = asp.aslinearoperator(dense), asp.aslinearoperator(asp.SparseTensor(sparse))
    dense *= 3
    sparse.data *= 3
    assert [(operator @ np.ones(2)).tolist() for operator in operators] == [[3, 3], [1, 1]]


def test_a_matrix_without_values_is_float64(tmp_path):
    (file := tmp_path / "path.mtx").write_text(
        "%%MatrixMarket matrix coordinate pattern symmetric\n4 4 3\n2 1\n3 2\n4 3\n"
    )
    operator = asp.aslinearoperator(asp.load(file))
    assert operator.dtype == (operator @ np.ones(4, "float32")).dtype == "float64"
    assert linalg.eigsh(operator, 1, which="LA")[0] == pytest.approx((1 + 5**0.5) / 2, abs=1e-13)


def test_a_pickle_names_only_what_is_public():
    tensor = asp.SparseTensor.from_coo(([1, 0], [0, 1]), [2.0, 3.0], shape=(2, 2), name="m").asformat("ell")
    for original in (tensor, asp.aslinearoperator(tensor), asp.aslinearoperator(tensor.to_scipy())):
        assert b"autosparse." not in (pickled := pickle.dumps(original))
        assert (pickle.loads(pickled) @ np.array([1.0, 10.0])).tolist() == [30, 2]
    assert repr(pickle.loads(pickle.dumps(tensor))) == repr(tensor)


@pytest.mark.parametrize("kind", [sp.csr_array, asp.SparseTensor])
def test_sparse_operands_and_operators_of_operators(kind):
    operator = asp.aslinearoperator(kind(TALL))
    assert asp.aslinearoperator(operator) is operator
    assert abs(operator @ SQUARE - TALL @ SQUARE).max() < 1e-9
    assert abs(operator.H @ TALL - TALL.T @ TALL).max() < 1e-9
