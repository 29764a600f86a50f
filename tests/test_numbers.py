"""Dtypes, and the numbers that trouble sparse kernels."""

import numpy as np
import pytest
import torch
from support import generator_for, random_choices, random_matrix

import autosparse as asp
from autosparse.dtypes import numpy_dtype

FORMATS = ["csr", "bsr", "sell", "ell", "dia", "grouped", "sbsr", "ubsr", "window", "test_csc", "test_coo"]


def one_row(values, columns=None):
    columns = range(len(values)) if columns is None else columns
    return asp.SparseTensor.from_coo(([1] * len(values), columns), values, shape=(2, max(columns) + 1))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.usefixtures("declared_formats")
class TestInEveryFormat:
    @pytest.mark.parametrize("width", [None, 1, 13])
    def test_complex_products(self, format, width):
        rng = generator_for(format, width)
        dtype, A = rng.choice(["complex64", "complex128"]), random_matrix(rng, 50, 90, 700)
        A = A.with_values((A.values * np.exp(1j * rng.random(A.nnz))).astype(dtype))
        X = (rng.normal(size=(90, width or 5, 2)) @ [1, 1j]).astype(dtype)
        kernel = asp.compile("spmm", A, width=width, config=random_choices(rng, format))
        np.testing.assert_allclose(kernel(X), A.to_scipy() @ X, atol=1e-4 if dtype == "complex64" else 1e-13)

    @pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
    def test_half_precision_adds_up_in_float32(self, format, dtype):
        ones = np.ones(4096, numpy_dtype(dtype))
        assert (one_row(ones).asformat(format) @ ones).tolist() == [0, 4096]
        assert asp.add(ones[:1], one_row(ones, [0] * 4096).asformat(format)).tolist() == [[1], [4096]]

    def test_max_sees_each_duplicate(self, format):
        A = one_row([1.0, 2.0, 3.0], [2, 0, 2]).asformat(format)
        assert asp.gspmm(A, np.ones(3), reduce="max").tolist() == [0, 3]
        assert asp.gspmm(A, -np.ones(3), reduce="max").tolist() == [0, -1]


@pytest.mark.parametrize("matrix", ["bool", "int8", "uint8", "int32", "int64", "uint64"])
@pytest.mark.parametrize("dense", ["bool", "int8", "int64", "uint64", "float32", "complex64"])
def test_integers_promote_as_in_scipy(matrix, dense):
    rng = generator_for(matrix, dense)
    A = asp.SparseTensor(rng.integers(0, 2**62 if matrix == dense else 100, (9, 30)).astype(matrix))
    for X in (rng.integers(0, 3, 30).astype(dense), rng.integers(0, 3, (30, 5)).astype(dense)):
        np.testing.assert_array_equal(A @ X, A.to_scipy() @ X, strict=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_as_torch(dtype):
    U = torch.randn(500, 9, generator=torch.Generator().manual_seed(0)).to(dtype)
    U[:3, 0] = torch.tensor([torch.nan, torch.inf, torch.finfo(dtype).max])
    diagonal = asp.SparseTensor.from_coo((range(500), range(500)), shape=(500, 500))
    torch.testing.assert_close(asp.gsddmm(diagonal, U, U, "mul"), U * U, rtol=0, atol=0, equal_nan=True)


def test_a_conjugate_that_torch_has_not_worked_out():
    x = torch.tensor([1 + 2j, 3j])
    assert (asp.SparseTensor(torch.eye(2) * 1j) @ x.conj()).tolist() == [2 + 1j, 3]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exp_is_right_over_its_range(dtype):
    limits = np.finfo(dtype)
    x = np.linspace(np.log(limits.tiny) + 1, np.log(limits.max) - 1e-3, 9999).astype(dtype)
    x = np.concatenate([x, np.array([0, -np.inf, np.inf, np.nan, -1e4, 1e4], dtype)])
    result = asp.gsddmm(np.ones((1, 1)), x[None], x[None], lambda u, v: np.exp(u))[0]
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(result, np.exp(x.astype("f8")).astype(dtype), rtol=3 * limits.eps)


@pytest.mark.parametrize(
    ("scores", "weights"),
    [
        ([1000, 1000], [0.5, 0.5]),
        ([0, 0], [0.5, 0.5]),
        ([-1e30, -1e30], [0.5, 0.5]),
        ([-np.inf, 3], [0, 1]),
        ([np.nan, 3], [np.nan, np.nan]),
    ],
)
def test_softmax_is_stable(scores, weights):
    np.testing.assert_array_equal(asp.softmax(one_row(np.float32(scores), [0, 0])).values, weights)


@pytest.mark.parametrize("reduce", ["mean", "max", "min"])
@pytest.mark.parametrize("x", [np.inf, -np.inf, np.nan])
def test_an_empty_row_is_zero_and_real_infinities_survive(reduce, x):
    np.testing.assert_array_equal(asp.gspmm(one_row([1.0]), np.array([x]), reduce=reduce), [0, x])


@pytest.mark.parametrize("place", range(3))
def test_max_and_relu_keep_nan(place):
    x = np.float32([1, 2, 3])
    x[place] = np.nan
    assert np.isnan(asp.gspmm(one_row(np.ones(3, "f4")), x, reduce="max")[1])
    assert np.isnan(asp.linear(x, one_row(np.ones(3, "f4")), relu=True)[1])


def test_a_python_number_takes_the_matrix_dtype():
    total = 1.5 + one_row(np.float32([2]))
    assert (total.dtype, total.tolist()) == ("float32", [[1.5], [3.5]])
