import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse import linalg
from support import logged, random_matrix

import autosparse as asp

RNG = np.random.default_rng(0)
TALL = random_matrix(RNG, 200, 120, 1500, "float64").to_scipy()
SQUARE = sp.csr_array(TALL.T @ TALL + sp.diags_array(np.arange(1.0, 121)))


def test_cg_eigsh_and_lsqr():
    operator, b = asp.aslinearoperator(SQUARE), RNG.random(120)
    np.testing.assert_allclose(
        linalg.cg(operator, b, rtol=1e-12)[0], np.linalg.solve(SQUARE.toarray(), b), atol=1e-9
    )
    np.testing.assert_allclose(linalg.eigsh(operator, 3, v0=b)[0], np.linalg.eigvalsh(SQUARE.toarray())[-3:])
    solution = linalg.lsqr(asp.aslinearoperator(TALL), TALL @ b, atol=1e-14, btol=1e-14, iter_lim=5000)[0]
    np.testing.assert_allclose(TALL @ solution, TALL @ b, atol=1e-8)


def test_a_shrinking_block_compiles_nothing(monkeypatch):
    operator, start = asp.aslinearoperator(SQUARE), RNG.random((120, 6))
    operator @ start, operator @ start[:, 0]
    monkeypatch.setattr("autosparse.backends.cpu.backend.load_code", None)
    values = linalg.lobpcg(operator, start, tol=1e-6, maxiter=500)[0]
    np.testing.assert_allclose(sorted(values), np.linalg.eigvalsh(SQUARE.toarray())[-6:])


@pytest.mark.parametrize("matrix", [TALL, TALL * (1 + 2j), TALL.astype("float32"), (TALL * 9).astype(int)])
def test_it_acts_as_scipys_own(matrix):
    ours, theirs = asp.aslinearoperator(matrix), linalg.aslinearoperator(matrix)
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
    assert [(row["op"], row["width"]) for row in logged(db, "workloads")] == [("spmm", None)]
