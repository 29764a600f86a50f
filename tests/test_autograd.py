"""Gradients, and torch's compilers."""

import dataclasses

import numpy as np
import pytest
import torch
from cases import CASES, Case, call
from support import generator_for, random_matrix
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import autosparse as asp
import autosparse.torch
from autosparse.torch.memo import fingerprint

A = random_matrix(np.random.default_rng(0), 6, 5, 14)
INDEX = torch.tensor(np.array(A.coords))
SMALL = {37: 3, 16: 2, 45: 3, 43: 2, 24: 3, 70: 2, 32: 2, 15: 2, 11: 2, 8: 2, 7: 2}

ALL_CASES = [
    dataclasses.replace(case, shapes={k: tuple(SMALL.get(n, n) for n in s) for k, s in case.shapes.items()})
    for case in CASES
] + [
    Case("gsddmm", {"U": ("m", 2, 3), "V": ("n", 1)}, {"message": "dot"}),
    Case("gsddmm", {"U": ("m", 3), "V": ("n", 2, 1)}, {"message": "mul"}),
    Case("gspmm", {"X": ("n", 3)}, {"message": "div", "reduce": "mean"}),
    Case("attention", {"Q": ("m", 2, 3), "K": ("n", 2, 3), "V": ("n", 1, 2)}),
]


def function_of(case, dtype="float64"):
    rng = generator_for(str(case))
    B = case.tensor(A, rng, dtype)
    inputs = [torch.tensor(x, requires_grad=True) for x in (B.values, *case.operands(B, rng, dtype))]
    order = torch.argsort(INDEX[0], stable=True)

    def function(values, *operands):
        if case.op.startswith("segment"):
            return getattr(asp, case.op)(*operands, INDEX[1][order], INDEX[0][order], A.shape[0])
        result = call(case, A.with_values(values), operands)
        return result.values if isinstance(result, asp.SparseTensor) else result

    return function, inputs, case.expected(B, [x.detach().numpy() for x in inputs[1:]])


@pytest.mark.parametrize("case", ALL_CASES, ids=str)
def test_gradients(case):
    function, inputs, expected = function_of(case)
    np.testing.assert_allclose(function(*inputs).detach(), expected, atol=1e-12)
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("op", ["spmm", "gspmm", "sddmm", "softmax", "attention", "linear"])
def test_second_derivatives(op):
    function, inputs, _ = function_of(next(case for case in ALL_CASES if case.op == op))
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_complex_gradients():
    values, X = (
        torch.randn(shape, dtype=torch.complex128, requires_grad=True) for shape in ((A.nnz,), (5, 2))
    )
    assert torch.autograd.gradcheck(lambda values, X: A.with_values(values) @ X, (values, X), fast_mode=True)


def test_gradients_pass_through_kernels_and_structural_operators():
    kernel = asp.compile("spmm", A, width=2, dtype="float64")

    def function(values, X):
        filled, _ = asp.fill_empty_rows(asp.reshape(A.with_values(values).T, (6, 5)), 2.0)
        return filled @ X + kernel(X) + (X.T @ filled.T).T

    inputs = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in ((A.nnz,), (5, 2))]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


def test_what_has_no_gradient_says_so():
    X = torch.ones(5, 2, requires_grad=True)
    with pytest.raises(asp.InputError, match="gradient"):
        asp.spmm(A, X, out=torch.empty(6, 2))
    with pytest.raises(asp.InputError, match=r"must have shape \(5, ...\)"):
        A @ torch.ones(9, 2, requires_grad=True)


class OpCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "autosparse":
            self.calls.append((function, args))
        return function(*args, **(kwargs or {}))


ONE_OF_EACH = [
    *{case.op: case for case in ALL_CASES}.values(),
    *(case for case in ALL_CASES if any(map(callable, case.params.values()))),
]


@pytest.mark.parametrize("case", ONE_OF_EACH, ids=str)
def test_opcheck(case):
    function, inputs, _ = function_of(case)
    with OpCalls() as mode:
        function(*inputs)
    op, args = mode.calls[-1]
    args = tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), args)
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_opcheck_of_a_pruned_layer():
    X, weight, bias = (torch.rand(shape, requires_grad=True) for shape in ((4, 5), (6, 5), (6,)))
    args = X, weight, torch.eye(6, 5), bias, False, False
    assert set(torch.library.opcheck(torch.ops.autosparse.pruned_linear, args).values()) == {"SUCCESS"}


def test_a_tensor_is_not_found_again_by_its_contents(monkeypatch):
    monkeypatch.setattr("autosparse.torch.graphs.derived", None)
    monkeypatch.setattr("autosparse.torch.graphs.fingerprint", None)
    X = torch.ones(5, 2, requires_grad=True)
    (A @ X).sum().backward()
    np.testing.assert_allclose(X.grad[:, 0], A.to_scipy().sum(axis=0), rtol=1e-5)


def test_the_result_of_a_product_may_be_overwritten():
    X = torch.ones(5, 2, requires_grad=True)
    (A @ X).mul_(2).sum().backward()
    np.testing.assert_allclose(X.grad[:, 0], 2 * A.to_scipy().sum(axis=0), rtol=1e-5)


@pytest.mark.parametrize("case", ONE_OF_EACH, ids=str)
def test_a_whole_graph_compiles(case):
    torch.compiler.reset()
    function, inputs, expected = function_of(case)
    result = torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs)
    np.testing.assert_allclose(result.detach(), expected, atol=1e-12)
    gradients = (
        torch.autograd.grad((y**2).sum(), inputs, allow_unused=True) for y in (result, function(*inputs))
    )
    torch.testing.assert_close(*gradients)


class Propagation(torch.nn.Module):
    def __init__(self, matrix):
        super().__init__()
        self.matrix = matrix

    def forward(self, X):
        return torch.relu(self.matrix @ X)


def test_each_matrix_gets_its_own_compiled_or_exported_result():
    torch.compiler.reset()
    X, product = torch.rand(5, 3), torch.compile(lambda B, X: torch.relu(asp.spmm(B, X)), fullgraph=True)
    for seed in (1, 2):
        B = random_matrix(np.random.default_rng(seed), 6, 5, 14)
        exported = torch.export.export(Propagation(B), (X,)).module()
        broken_up = torch.compile(Propagation(B), backend="eager")
        for result in (product(B, X), exported(X), broken_up(X)):
            np.testing.assert_allclose(result, np.maximum(B.to_scipy() @ X.numpy(), 0), atol=1e-6)


@pytest.mark.parametrize("size", [5, 100_001])
def test_a_fingerprint_sees_any_edit(size):
    values = torch.rand(size + 1, generator=torch.Generator().manual_seed(0))[1:]
    seen = {
        fingerprint(values),
        fingerprint(-values),
        fingerprint(values.flip(0)),
        fingerprint(values.roll(2)),
    }
    for place in (0, size // 2, size - 1):
        values.numpy()[place] *= -1
        seen.add(fingerprint(values))
    assert len(seen) == 7
    assert fingerprint(values.clone()) == fingerprint(values)
