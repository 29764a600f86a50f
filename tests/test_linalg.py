"""The fused solvers, against SciPy's own step by step."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import linalg
from support import generator_for, random_choices, workload_of

import autosparse as asp
from autosparse.backends.cpu import compact
from autosparse.backends.defaults import with_defaults
from autosparse.formats import FORMATS
from autosparse.linalg import system

RNG = np.random.default_rng(0)
SOLVERS = ["cg", "bicgstab"]


def definite(source, shift=0.01):
    A = abs(asp.load(source).astype("float64").to_scipy())
    A = A + A.T
    return sp.csr_array(sp.diags_array(A.sum(axis=1) * (1 + shift) + shift) - A)


MESH = definite("gen:social:nodes=1003,degree=6")
POISSON = sp.csr_array(
    -linalg.LaplacianNd((101, 99), boundary_conditions="dirichlet").tosparse(), dtype=float
)
ELEMENTS = definite("gen:fem:side=8")
B = RNG.random(1003)


@pytest.fixture(autouse=True)
def fused_at_any_size(monkeypatch):
    monkeypatch.setattr(system, "LEAST_ENTRIES", 1)


@pytest.fixture
def never_scipy(monkeypatch):
    monkeypatch.setattr("autosparse.linalg.krylov.solve_in_scipy", None)


def assert_as_scipy(solver, A, b, *args, ours=None, tolerance=1e-8, **options):
    x, info = getattr(asp.linalg, solver)(A if ours is None else ours, b, *args, **options)
    expected, expected_info = getattr(linalg, solver)(A, b, *args, **options)
    assert (info, x.dtype, x.shape) == (expected_info, expected.dtype, expected.shape)
    np.testing.assert_allclose(x, expected, rtol=0, atol=tolerance * abs(expected).max())
    return info


PRECONDITIONERS = {
    "none": None,
    "Jacobi": sp.diags_array(1 / MESH.diagonal()),
    "Jacobi as CSR": sp.csr_matrix(sp.diags_array(1 / MESH.diagonal())),
    "constant": 0.25 * sp.eye_array(1003),
    "operator": linalg.LinearOperator(MESH.shape, lambda r: r / MESH.diagonal()),
    "sparse": sp.diags_array([0.1, 1, 0.1], offsets=[-1, 0, 1], shape=MESH.shape),
    "dense": np.diag(1 / MESH.diagonal()),
}


@pytest.mark.parametrize("M", PRECONDITIONERS.values(), ids=PRECONDITIONERS)
@pytest.mark.parametrize("solver", SOLVERS)
def test_each_step_is_scipys(solver, M, never_scipy):
    ours, theirs = [], []
    for library, steps in ((asp.linalg, ours), (linalg, theirs)):
        x0 = B[::-1].copy()
        getattr(library, solver)(
            MESH, B, x0, M=M, maxiter=6, callback=lambda x, to=steps: to.append(x.copy())
        )
        assert (x0 == B[::-1]).all()
    np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-10)
    assert assert_as_scipy(solver, MESH, B, M=M, rtol=1e-12) == 0


@settings(max_examples=60)
@given(
    st.sampled_from(SOLVERS),
    st.integers(1, 70),
    st.sampled_from(
        [{}, {"maxiter": 0}, {"maxiter": 2}, {"atol": 0.1}, {"rtol": 2}, {"rtol": 0, "maxiter": 1}]
    ),
    st.sampled_from([sp.csr_array, sp.csc_matrix, sp.coo_array, sp.dia_array, asp.csr_array, asp.csc_array]),
    st.booleans(),
)
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_any_size_format_and_stopping_rule(solver, size, options, kind, as_column):
    A = sp.random_array((size, size), density=0.2, rng=size)
    A = kind((A + A.T if solver == "cg" else A) + size * sp.eye_array(size))
    assert_as_scipy(solver, A, B[:size, None] if as_column else B[:size], **options)


@pytest.mark.parametrize(("values", "vector"), [("f4", "f4"), ("f4", "f8"), ("i8", "f4"), ("f4", "i4")])
def test_dtypes_are_scipys(values, vector, never_scipy):
    assert_as_scipy("cg", POISSON.astype(values), np.ones(9999, vector), maxiter=5, tolerance=1e-4)


def test_breakdowns_have_scipys_codes(never_scipy):
    rotation = sp.csr_array([[0.0, 1], [-1, 0]])
    assert assert_as_scipy("bicgstab", rotation, np.array([1.0, 0])) == -11
    assert assert_as_scipy("bicgstab", MESH, B * 1e-20) == -10
    with pytest.warns(RuntimeWarning):
        x, info = asp.linalg.cg(rotation, np.array([1.0, 0]))
    assert info == 20 and np.isnan(x).all()


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_rest_is_left_to_scipy(solver):
    assert_as_scipy(solver, MESH, B * 1j)
    assert_as_scipy(solver, MESH, B * 1j, ours=asp.SparseTensor(MESH), rtol=1e-12)
    assert_as_scipy(solver, MESH, B * 0, B)
    assert_as_scipy(solver, MESH, B, "Mb", M=PRECONDITIONERS["Jacobi"])
    assert_as_scipy(solver, MESH.toarray(), B)
    assert_as_scipy(solver, linalg.aslinearoperator(MESH), B)
    for A, b, options in [
        (MESH[:5], B, {}),
        (MESH, B[:5], {}),
        (MESH, B, {"atol": -1}),
        (MESH, B, {"M": POISSON}),
    ]:
        with pytest.raises(ValueError):
            getattr(asp.linalg, solver)(A, b, **options)


def test_unsorted_and_spoilt_indices(never_scipy):
    A = MESH[::-1, ::-1]
    before = A.indices.copy()
    assert not A.has_sorted_indices
    assert_as_scipy("cg", A, B, rtol=1e-12)
    assert (A.indices == before).all()
    A.indices[5] = 1003
    with pytest.raises(asp.InputError, match="outside"):
        asp.linalg.cg(A, B)


def config_of(tensor):
    return tensor.stored.attachments["solver"].kernel.plan.config


@pytest.mark.parametrize(
    ("A", "format", "coding"),
    [
        (POISSON, "dia", "int8"),
        (ELEMENTS, "sbsr", "plain"),
        (definite("gen:mesh:nodes=1500"), "ubsr", "plain"),
        (definite("gen:mesh:nodes=9000,block=1"), "sell", "plain"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_long_solve_packs_the_matrix(A, format, coding, monkeypatch, never_scipy):
    monkeypatch.setattr("autosparse.schedule.workload._SYMMETRY_PAYS_FROM", 0)
    tensor, b = asp.SparseTensor(A), RNG.random(A.shape[0])
    assert_as_scipy("cg", A, b, ours=tensor, maxiter=20)
    assert config_of(tensor).format == "csr"
    monkeypatch.setattr(compact, "_LOADING", 0)
    monkeypatch.setattr(compact, "_PACKING", 0)
    assert assert_as_scipy("cg", A, b, ours=asp.aslinearoperator(tensor), rtol=1e-12) == 0
    assert (config_of(tensor).format, config_of(tensor).get("coding", "plain")) == (format, coding)
    np.testing.assert_allclose(tensor @ b, A @ b, atol=1e-10)


@pytest.mark.parametrize("knobs", [{"order": "neighbours"}, {"split": "entries"}, {"panel_kib": 4}])
def test_any_adopted_config_serves(knobs, never_scipy):
    tensor, b = asp.SparseTensor(POISSON), RNG.random(9999)
    workload = workload_of(tensor)
    tensor.structure.dispatcher.adopt(workload, config := with_defaults(knobs, workload))
    assert_as_scipy("cg", POISSON, b, b, ours=tensor, maxiter=20)
    assert config_of(tensor) == config


@pytest.mark.parametrize("format", FORMATS)
def test_a_random_config_of_each_format_serves(format, never_scipy):
    tensor, b = asp.SparseTensor(ELEMENTS), RNG.random(ELEMENTS.shape[0])
    workload = workload_of(tensor)
    config = with_defaults(random_choices(generator_for(format), format), workload)
    tensor.structure.dispatcher.adopt(workload, config)
    assert_as_scipy("cg", ELEMENTS, b, ours=tensor, maxiter=5)


def test_a_scaled_matrix(monkeypatch, never_scipy):
    monkeypatch.setattr(compact, "_LOADING", 0)
    monkeypatch.setattr(compact, "_PACKING", 0)
    scales = sp.diags_array(1 + RNG.random(9999))
    A, b = sp.csr_array(scales @ abs(POISSON).sign()), RNG.random(9999)
    tensor = asp.SparseTensor(A)
    workload = workload_of(tensor)
    assert workload.coding == "scaled"
    assert_as_scipy("cg", A, b, maxiter=10, tolerance=1e-6)
    tensor.structure.dispatcher.adopt(workload, with_defaults({"coding": "scaled"}, workload))
    assert_as_scipy("bicgstab", A, b, ours=tensor, maxiter=3)


def test_later_solves_follow_an_array(never_scipy):
    A = asp.csr_array(MESH, copy=True)
    for step in range(1, 5):
        assert_as_scipy("cg", MESH * step, B, ours=A, rtol=1e-12)
        A.data *= (step + 1) / step


def test_solves_on_several_threads_repeat(never_scipy):
    tensor, b = asp.SparseTensor(POISSON), RNG.random(9999)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: asp.linalg.cg(tensor, b, maxiter=30)[0].tolist(), range(6))
    assert others == [first] * 5
