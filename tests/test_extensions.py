"""Users' functions, formats and operators."""

import math

import numpy as np
import pytest
import torch
from cases import gspmm, softmax
from support import logged, random_matrix

import autosparse as asp
from autosparse.formats import FORMATS

A = random_matrix(np.random.default_rng(0), 30, 30, 200, "float64")
X = np.random.default_rng(1).uniform(0.5, 2, (30, 6))


@pytest.mark.parametrize(
    "message",
    [
        lambda x, e: 2 - x / (1 + e**2),
        lambda x, e: np.log(x) * np.sqrt(x) + x**1.5 - np.square(e),
        lambda x, e: (x >= 1) * x + (e != 0) - (x <= e) + np.clip(-x, -1, e),
        lambda x, e: 1.0 + 0 * x,
    ],
)
def test_a_message_computes_what_numpy_does(message):
    np.testing.assert_allclose(asp.gspmm(A, X, message=message), gspmm(A, X, message=message), atol=1e-12)


def test_a_message_in_torch():
    result = asp.gspmm(A, X, message=lambda x, e: torch.relu(x * e) + torch.sigmoid(x))
    expected = gspmm(A, X, message=lambda x, e: np.maximum(x * e, 0) + 1 / (1 + np.exp(-x)))
    np.testing.assert_allclose(result, expected)


def test_a_reduction_with_an_identity_of_its_own():
    result = asp.gspmm(A, X, message="copy", reduce=lambda a, b: np.sqrt(a * a + b * b), identity=0)
    np.testing.assert_allclose(result, gspmm(A, X, message="copy", reduce=np.hypot))


def test_a_function_is_traced_anew_when_what_it_captured_changes():
    def message(x, e):
        return slope * x

    for slope in (1, 3):
        np.testing.assert_allclose(asp.gspmm(A, X, message=message), slope * gspmm(A, X, message="copy"))


def test_the_log_keys_a_function_by_what_it_computes(db):
    def scaled(feature, weight):
        return weight * feature + 1

    asp.tune("gspmm", A, width=6, message=lambda x, e: 1 + x * e, reduce="max", trials=3)
    assert [trial["status"] for trial in logged(db, "trials")] == ["ok"] * 3
    assert asp.compile("gspmm", A, width=6, message=scaled, reduce="max").origin == "measured"
    assert asp.best("gspmm", A, width=6, message=lambda x, e: 2 + x * e, reduce="max") is None
    assert asp.best("gspmm", A, width=6, message=scaled) is None


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"message": lambda x, e: x if x > 0 else e}, "message cannot be traced.*np.where"),
        ({"message": lambda x, e: max(x, e)}, "np.maximum"),
        ({"message": lambda x, e: math.exp(x)}, "message cannot be traced"),
        ({"message": lambda x, e: np.sin(x)}, "no sin"),
        ({"message": lambda x: x}, "function of 2 values"),
        ({"message": lambda x, e: x * X}, "real numbers, got ndarray"),
        ({"message": lambda x, e: x.sum()}, "cannot hold a sum"),
        ({"reduce": lambda a, b: a - b}, "in any order"),
        ({"reduce": lambda a, b: np.clip(a + b, -10, 10)}, "in any order"),
        ({"message": lambda x, e: np.where(x)}, "just its 3 values"),
        ({"reduce": "max", "identity": 0}, "identity goes with a function"),
        ({"reduce": lambda a, b: a + b + 1}, "identity="),
    ],
)
def test_what_cannot_be_traced_is_refused(params, cause):
    with pytest.raises(asp.AutosparseError, match=cause):
        asp.gspmm(A, X, **params)


def test_an_operator_with_a_softmax():
    @asp.operator(asp.at_row("own"), asp.at_column("source"), asp.at_column("X"))
    def graph_attention(own, source, X, *, slope=0.2):
        return asp.Softmax(np.maximum(own + source, slope * (own + source)), X)

    rng, (row, col) = np.random.default_rng(2), A.coords
    own, source, features = rng.normal(size=(30, 2)), rng.normal(size=(30, 2)), X.reshape(30, 2, 3)
    scores = own[row] + source[col]
    expected = gspmm(A, features, softmax(A, np.where(scores > 0, scores, 0.1 * scores))[..., None])
    np.testing.assert_allclose(graph_attention(A, own, source, features, slope=0.1), expected)


def test_formats_describe_their_levels():
    assert FORMATS["csr"].levels == ("dense", "compressed")
    assert all(len(format.levels) == len(format.axes) for format in FORMATS.values())


def test_a_record_in_a_format_that_is_not_declared_here_is_passed_over():
    asp.declare_format("columns", ("dense", "compressed"), (1, 0))
    assert asp.tune("spmm", A, width=6, format="columns", trials=2).config.format == "columns"
    del FORMATS["columns"]
    assert asp.compile("spmm", A, width=6).config.format == "csr"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: asp.declare_format("csr", ("dense", "compressed")), "built-in"),
        (lambda: asp.declare_format("mine", ("dense", "hashed")), "levels must be"),
        (lambda: asp.declare_format("mine", ("dense", "compressed"), (0, 0)), "axes must be"),
        (lambda: asp.operator(asp.at_row("U"))(lambda V: None), r"must be \['U'\]"),
        (lambda: asp.operator(asp.at_row("total"))(lambda total: None), "autosparse uses it"),
        (lambda: asp.operator()(asp.softmax), "built-in"),
        (lambda: asp.operator(asp.at_row("U"))(lambda U: U)(A, X), "must return a formula"),
        (lambda: asp.gsddmm(A, X, X, lambda u, v: u * (u * v).sum()), "one sum"),
    ],
)
def test_bad_declarations(call, cause):
    with pytest.raises(asp.AutosparseError, match=cause):
        call()


def test_a_float_constant_makes_integers_floats():
    pattern, small = A.with_values(None), np.full((30, 1), 100, "uint8")
    counts = np.bincount(A.coords[0], minlength=30)[:, None]
    np.testing.assert_array_equal(asp.gspmm(pattern, small, message=lambda x, e: x - 128.0), -28.0 * counts)
    assert asp.gspmm(pattern, small, message=lambda x, e: x**2.0).dtype == "float64"
    assert asp.gspmm(pattern, small, message=lambda x, e: x**2 - 3, reduce=np.add).dtype == "uint8"


def test_an_operand_that_is_not_read_has_no_say():
    np.testing.assert_allclose(asp.gsddmm(A, X[:, :1], X, lambda u, v: u.sum(-1)), X[A.coords[0], 0])
    np.testing.assert_allclose(asp.gspmm(A, X, message=lambda x, e: e), A.to_scipy().sum(axis=1))

    @asp.operator(asp.at_column("h"), asp.at_column("g"))
    def second(h, g):
        return asp.Reduction(asp.VALUE * g)

    np.testing.assert_allclose(second(A, X, X[:, 0]), A.to_scipy() @ X[:, 0])


@pytest.mark.parametrize(
    "message",
    [
        lambda x, e=None: torch.nn.functional.relu(torch.mul(x, e)),
        lambda *both: torch.clamp(both[0] * both[1], min=0),
        lambda x, e: np.clip(x * e, 0, None),
    ],
)
def test_other_ways_to_write_a_message(message):
    np.testing.assert_allclose(
        asp.gspmm(A, X, message=message), gspmm(A, X, message=lambda x, e: x * e.clip(0))
    )


def test_a_redefined_operator_does_not_inherit_records():
    def mine(h):
        return asp.Reduction(np.log(h) * power, lambda a, b: np.sqrt(a * a + b * b), identity=0)

    power = 1
    asp.operator(asp.at_column("h"))(mine)
    assert asp.tune("mine", A, width=6, trials=2).origin == "measured"
    power = 2
    assert asp.best("mine", A, width=6) is None
