"""Products over other semirings, `empty=`, and complex products from the left."""

import numpy as np
import pytest
import scipy.sparse.csgraph
import torch
from support import generator_for, random_choices, random_matrix, run_cli

import autosparse as asp

SEMIRINGS = {
    "min-plus": (np.add, "min", np.inf),
    "max-min": (np.minimum, "max", -np.inf),
    "max-times": (np.multiply, "max", None),
    "min-copy": (lambda x, e: x, "min", -7.0),
}


def reference(A, X, message, reduce, empty):
    row, col = A.coords
    result = np.full((A.shape[0], *X.shape[1:]), np.inf if reduce == "min" else -np.inf, X.dtype)
    with np.errstate(invalid="ignore"):
        (np.minimum if reduce == "min" else np.maximum).at(result, row, message(X[col].T, A.values).T)
    result[np.bincount(row, minlength=A.shape[0]) == 0] = empty or 0
    return result


@pytest.mark.parametrize("semiring", SEMIRINGS)
@pytest.mark.parametrize(
    ("format", "width"),
    [*((name, 1) for name in ("csr", "sell", "bsr", "dia", "window", "sbsr")), ("bsr", 20)],
)
def test_padding_is_invisible_even_beside_infinities(semiring, format, width):
    rng, (message, reduce, empty) = generator_for(semiring, format, width), SEMIRINGS[semiring]
    A, config = random_matrix(rng, 90, 90, 900), random_choices(rng, format)
    kernel = asp.compile("gspmm", A, width=width, message=message, reduce=reduce, empty=empty, config=config)
    X = rng.normal(size=(90, width)).astype("float32")
    for special in (1, np.inf, -np.inf, np.nan):
        X[[0, 1, 45, 89]] = special
        np.testing.assert_array_equal(kernel(X), reference(A, X, message, reduce, empty))


def shortest_paths(G, relax):
    d = np.where(np.arange(G.shape[0]) == 0, 0, np.inf)
    for _ in range(G.shape[0]):
        d = np.minimum(d, relax(d))
    return d


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("format", ["csr", "sell"])
def test_bellman_ford(target, format, stand_in):
    small = asp.SparseTensor.from_coo(([1, 1], [0, 2]), [5.0, 1.0], shape=(3, 3))
    rng = np.random.default_rng(0)
    weights = rng.integers(1, 9, (40, 40)) * (rng.random((40, 40)) < 0.06).astype(float)
    expected = [[0, 5, np.inf], scipy.sparse.csgraph.dijkstra(weights.T, indices=0)]
    for G, distances in zip((small, asp.SparseTensor(weights)), expected, strict=True):
        options = {"message": "add", "reduce": "min", "empty": np.inf}
        kernel = asp.compile("gspmm", G, width=1, target=target, config={"format": format}, **options)
        np.testing.assert_array_equal(shortest_paths(G, lambda d, k=kernel: k(d[:, None])[:, 0]), distances)
        np.testing.assert_array_equal(
            shortest_paths(G, lambda d, G=G, o=options: asp.gspmm(G, d, **o)), distances
        )


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("reduce", "empty", "first"), [("sum", -1, 7), ("mean", np.nan, 3.5), ("max", np.inf, 5)]
)
def test_any_reduction_takes_any_empty(target, reduce, empty, first, stand_in):
    kernel = asp.compile("gspmm", [[1.0, 2.0], [0, 0]], width=1, target=target, reduce=reduce, empty=empty)
    np.testing.assert_array_equal(kernel(np.array([[5.0], [1.0]]))[:, 0], [first, empty])


def test_empty_is_checked_tuned_and_read_back_from_the_log():
    source = "gen:rmat:scale=7"
    with pytest.raises(asp.InputTypeError, match="empty must be a real number"):
        asp.gspmm(np.eye(2), np.ones(2), empty="none")
    params = [word for setting in ("message=add", "reduce=min", "empty=inf") for word in ("--param", setting)]
    done = run_cli("tune", source, "--op", "gspmm", "--width", 1, "--trials", 3, *params)
    assert done.returncode == 0, done.stderr
    record = asp.best("gspmm", asp.load(source), width=1, message="add", reduce="min", empty=np.inf)
    assert {trial.status for trial in asp.trials(op="gspmm")} == {"ok"}
    assert "inf" in asp.source(record)


@pytest.mark.parametrize(("reduce", "empty"), [("min", np.inf), ("max", -3.0), ("mean", 2.0)])
def test_gradients_ignore_empty_rows(reduce, empty):
    A = random_matrix(np.random.default_rng(1), 8, 5, 14, "float64")
    values = torch.tensor(A.values, requires_grad=True)
    x = torch.linspace(0, 1, 5, dtype=torch.float64, requires_grad=True)

    def relax(values, x):
        return asp.gspmm(A.with_values(values * 1), x, message="add", reduce=reduce, empty=empty).clamp(max=9)

    assert torch.autograd.gradcheck(relax, (values, x))
    compiled = torch.compile(relax, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(values, x), relax(values, x))


@pytest.mark.parametrize("shape", [(7,), (3, 7), (2, 3, 7)])
@pytest.mark.parametrize(("left", "right"), [(1j, 1), (1, 2 - 1j), (1 + 1j, 2 - 1j)])
def test_complex_products_from_the_left(shape, left, right):
    rng = np.random.default_rng(2)
    A, X = random_matrix(rng, 7, 5, 20, "float64"), rng.normal(size=shape) * left
    A = A.with_values(A.values * right)
    for operand in (X, X.tolist(), torch.tensor(X)):
        np.testing.assert_allclose(np.asarray(operand @ A), X @ A.to_scipy().toarray(), atol=1e-14)
    X, values = (torch.tensor(array, requires_grad=True) for array in (X, A.values))
    assert torch.autograd.gradcheck(
        lambda X, values: X @ A.with_values(values * 1), (X, values), fast_mode=True
    )
