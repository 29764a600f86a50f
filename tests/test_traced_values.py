"""Values that come from torch: none is lost, no gradient is dropped, and none is used when stale."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch

import autosparse as asp

P = asp.SparseTensor.from_coo(([0, 0, 1], [0, 1, 1]), shape=(2, 2))


@pytest.fixture(autouse=True)
def new_compiler():
    torch.compiler.reset()


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_values_leave_a_compiled_function(needs_gradient):
    A = compiled(lambda w: P.with_values(w))(torch.tensor([2.0, 3, 4], requires_grad=needs_gradient))
    assert (A @ torch.ones(2)).tolist() == [5, 4]
    with torch.no_grad():
        assert (A @ np.ones(2)).tolist() == asp.compile("spmv", A)(np.ones(2, "f4")).tolist() == [5, 4]
        assert (A.T @ np.ones(2)).tolist() == (np.ones(2) @ A).tolist() == [2, 7]
        assert A.to_scipy().toarray().tolist() == (np.zeros((2, 2)) + A).tolist() == [[2, 3], [0, 4]]
        assert pickle.loads(pickle.dumps(A.astype("float64"))).values.tolist() == [2, 3, 4]
        assert asp.fill_empty_rows(asp.reshape(A, (4, 1)), 9)[0].values.tolist() == [2, 3, 9, 4]
        assert copy.deepcopy(A).dtype == "float32"


def test_a_compiled_sparse_result_has_its_values():
    U = torch.tensor([[1.0], [2.0]], dtype=torch.float64)
    A = compiled(lambda U: asp.sddmm(P, U, U))(U)
    assert (A.dtype, (A @ np.ones(2)).tolist()) == ("float64", [3, 4])
    assert (compiled(lambda: asp.softmax(A))() @ np.ones(2)).tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("format", [None, "bsr"])
def test_a_transpose_made_without_gradients_has_them_later(mode, format):
    w, x = torch.ones(3, requires_grad=True), torch.ones(2, 3)
    A = P.with_values(w).asformat(format)
    with mode():
        x.T @ A, A.T @ x
    for product in (lambda y: A.T @ y, lambda y: y.T @ A):
        assert torch.autograd.grad(product(A @ x).sum(), w)[0].tolist() == [12, 12, 6]


def test_a_transpose_compiles():
    w, x = torch.ones(3, requires_grad=True), torch.ones(2, 3)
    function = compiled(lambda w: asp.spmm(P.with_values(w).T, asp.spmm(P.with_values(w), x)))
    assert torch.autograd.grad(function(w).sum(), w)[0].tolist() == [12, 12, 6]


X = torch.ones(2, 2)


def times(B, operand=X):
    return lambda: B @ operand


ROUTES = {
    "product": times,
    "transpose": lambda A: times(A.T),
    "from the left": lambda A: lambda: X @ A,
    "astype": lambda A: times(A.astype("float64")),
    "asformat": lambda A: partial(A.asformat("ell").__rmatmul__, X),
    "reshape": lambda A: times(asp.reshape(A, (1, 4)), torch.ones(4)),
    "fill_empty_rows": lambda A: times(asp.fill_empty_rows(A, 0)[0]),
    "with_values": lambda A: times(P.with_values(A)),
    "kernel": lambda A: partial(asp.compile("spmm", A, width=2), X),
    "no_grad": lambda A: torch.no_grad()(times(A)),
    "values": lambda A: lambda: A.values,
    "to_scipy": lambda A: A.to_scipy,
    "compiled": lambda A: compiled(lambda: asp.spmm(A, X)),
}
STEPS = {
    "sgd": lambda w: torch.optim.SGD([w], 1).step(),
    "fused": lambda w: torch.optim.Adam([w], fused=True).step(),
    "data": lambda w: w.data.mul_(2),
    "new data": lambda w: setattr(w, "data", w.data + 1),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_every_route_refuses_stale_values(route, step):
    w = torch.ones(3, requires_grad=True)
    use, w.grad = route(P.with_values(w)), torch.ones(3)
    use()
    step(w)
    with pytest.raises(asp.InputError, match="with_values again"):
        use()


@pytest.mark.parametrize(
    "make",
    [
        lambda w: P.with_values(w.view(-1)[:3]),
        lambda w: asp.SparseTensor(w),
        lambda w: compiled(lambda w: P.with_values(w.view(-1)[:3]))(w),
    ],
)
def test_a_part_of_a_parameter_is_watched_too(make):
    w = torch.ones(2, 2, requires_grad=True)
    A = make(w)
    (A @ X).sum().backward()
    STEPS["fused"](w)
    with pytest.raises(asp.InputError, match="with_values again"):
        A @ X


def test_detached_values_are_a_snapshot():
    w = torch.tensor([2.0, torch.nan, 4], requires_grad=True)
    A, B = P.with_values(w), P.with_values(w.detach())
    assert (A @ torch.ones(2))[1] == 4  # a NaN is no change
    w.data.mul_(2)
    assert (B @ torch.ones(2))[1] == 4
