"""Gradients of users' own formulas, against torch's autograd on the gathered entries."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import logged, random_matrix

import autosparse as asp
from autosparse.dispatch import usage
from autosparse.ops.derivatives import DERIVATIVES
from autosparse.ops.terms import FUNCTIONS

A = random_matrix(np.random.default_rng(0), 7, 6, 20, "float64")
ROW, COL = torch.tensor(np.array(A.coords)).long()


def tensors(*shapes, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return [(torch.rand(shape, generator=generator) + 0.25).to(dtype).requires_grad_() for shape in shapes]


def by_row(messages, reduce):
    rows = [messages[row == ROW] for row in range(A.shape[0])]
    return torch.stack(
        [reduce(each, 0) if len(each) else messages.new_zeros(messages.shape[1:]) for each in rows]
    )


def assert_same_gradients(ours, theirs, inputs, **tolerance):
    torch.testing.assert_close(ours, theirs, **tolerance)
    weights = torch.linspace(-1, 2, ours.numel()).reshape(ours.shape).to(ours.dtype)
    found = (torch.autograd.grad(y, inputs, weights, materialize_grads=True) for y in (ours, theirs))
    torch.testing.assert_close(*found, **tolerance)


def test_every_function_has_a_derivative():
    assert DERIVATIVES.keys() == set(FUNCTIONS)


UNARY = [torch.tanh, torch.sigmoid, torch.abs, lambda a: torch.relu(a - 0.7), lambda a: torch.exp(-a * a)]
UNARY += [lambda a: torch.log(1 + a * a), lambda a: torch.sqrt(2 + a * a), lambda a: torch.clamp(a, 0.4, 0.9)]
BINARY = [torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum, lambda a, b: a / (1 + b * b)]
BINARY += [lambda a, b: torch.where(a > 0.8, a, b), lambda a, b: (1 + a * a) ** torch.tanh(b)]

MESSAGES = st.recursive(
    st.sampled_from([lambda x, e: x, lambda x, e: e]),
    lambda inner: (
        st.builds(lambda f, a: lambda x, e: f(a(x, e)), st.sampled_from(UNARY), inner)
        | st.builds(lambda f, a, b: lambda x, e: f(a(x, e), b(x, e)), st.sampled_from(BINARY), inner, inner)
    ),
    max_leaves=4,
)


@settings(max_examples=15)
@given(MESSAGES, st.sampled_from(["sum", "mean", "max"]), st.sampled_from([(2, 3), (2, 1), (1, 3)]))
def test_random_messages(part, reduce, features):
    def message(x, e):
        return part(x, e) + x * e

    inputs = X, E = tensors((6, 2, 3), (A.nnz, *features))
    expected = by_row(message(X[COL], E), {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[reduce])
    assert_same_gradients(asp.gspmm(A, X, E, message, reduce), expected, inputs)


@pytest.mark.parametrize(
    ("combine", "identity", "reduce"),
    [
        (np.multiply, None, torch.prod),
        (np.minimum, None, torch.amin),
        (lambda a, b: np.where(a > b, a, b), None, torch.amax),
        (lambda a, b: a + b - a * b, None, lambda m, axis: 1 - (1 - m).prod(axis)),
        (lambda a, b: np.log(np.exp(a) + np.exp(b)), None, torch.logsumexp),
    ],
)
def test_reductions_with_ties_zeros_and_ones(combine, identity, reduce):
    X = torch.tensor(np.random.default_rng(0).choice([0, 0.5, 0.5, 1, 2], (6, 16)), requires_grad=True)
    result = asp.gspmm(A, X, message="copy", reduce=combine, identity=identity)
    assert_same_gradients(result, by_row(X[COL], reduce), [X])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_maximum_in_half_precision_finds_its_entry(dtype):
    X, E = tensors((6, 8), (A.nnz, 8), dtype=dtype)
    expected = by_row(X.float()[COL] * E.float(), torch.amax).to(dtype)
    assert_same_gradients(asp.gspmm(A, X, E, reduce="max"), expected, [X, E], rtol=0.02, atol=0.02)


def test_a_saturated_sigmoid_has_no_nan():
    X = torch.tensor([[-200.0, 200.0]] * 6, requires_grad=True)
    asp.gspmm(A.with_values(None), X, message=lambda x, e: torch.sigmoid(x)).sum().backward()
    assert X.grad.tolist() == [[0, 0]] * 6


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_the_backward_pass_of_an_extreme_stores_no_message(reduce):
    B = random_matrix(np.random.default_rng(0), 20, 20, 4000)
    values, X = tensors((B.nnz,), (20, 64), dtype=torch.float32)
    result = asp.gspmm(B.with_values(values), X, reduce=reduce)
    with torch.profiler.profile(profile_memory=True) as profile, usage.recording() as uses:
        result.sum().backward()
    assert max(event.cpu_memory_usage for event in profile.events()) < B.nnz * 64
    assert max(np.prod(use.workload.result_shape) for use in uses) == B.nnz


def test_an_operator_whose_finish_reads_the_total_and_an_operand():
    @asp.operator(asp.at_row("own"), asp.at_column("other"))
    def diffusion(own, other):
        return asp.Reduction(
            asp.VALUE * (other - own), finish=lambda total, n: np.tanh(total * own) / (n + 1)
        )

    inputs = values, own, other = tensors((A.nnz,), (7, 2, 1), (6, 3))
    total = by_row(values[:, None, None] * (other[COL, None] - own[ROW]), torch.sum)
    expected = torch.tanh(total * own) / (ROW.bincount(minlength=7) + 1)[:, None, None]
    assert_same_gradients(diffusion(A.with_values(values), own, other), expected, inputs)


def gated_attention():
    @asp.operator(
        asp.at_row("Q"), asp.at_column("K"), asp.at_row("heat"), asp.at_column("V"), asp.at_entry("E")
    )
    def gated(Q, K, heat, V, E, *, slope=0.2):
        return asp.Softmax(np.tanh((Q - K).sum() * heat) + slope * asp.VALUE, V * np.exp(E))

    return gated


def test_an_operator_with_a_softmax():
    gated = gated_attention()
    inputs = values, Q, K, heat, V, E = tensors(
        (A.nnz,), (7, 2, 3), (6, 1, 1), (7, 2), (6, 2, 4), (A.nnz, 1, 1)
    )

    def function(values, *operands):
        return gated(A.with_values(values), *operands, slope=0.5)

    scores = torch.exp(torch.tanh((Q[ROW] - K[COL]).sum(-1) * heat[ROW]) + 0.5 * values[:, None])
    weights = scores / by_row(scores, torch.sum)[ROW]
    expected = by_row(weights[..., None] * V[COL] * torch.exp(E), torch.sum)
    assert_same_gradients(function(*inputs), expected, inputs)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same_gradients(compiled(*inputs), function(*inputs), inputs)


def test_a_gradient_runs_on_the_logged_kernel(db):
    B = A.asformat(None)
    config = asp.tune("spmm", B.T, width=4, format="grouped", trials=2).config
    assert logged(db, "trials")
    with usage.recording() as uses:
        (B @ tensors((6, 4))[0]).sum().backward()
    assert [use.workload.op.name for use in uses] == ["spmm", "spmm"]
    assert asp.best("spmm", B.T, width=4, format="grouped").config == config
    assert uses[1].workload.pattern.fingerprint == B.T.pattern.fingerprint


class Layer(torch.nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.slope = slope

    def forward(self, X):
        return asp.gspmm(A, X, message=lambda x, e: np.maximum(x * e, self.slope * x), reduce=np.maximum)


def test_a_compiled_message_follows_what_it_reads():
    torch.compiler.reset()
    [X] = tensors((6, 3))
    for layer in (Layer(0.1), Layer(0.2), Layer(0.3)):
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        assert_same_gradients(compiled(X), layer(X), [X])
    layer.slope = 0.4
    assert_same_gradients(compiled(X), layer(X), [X])


def test_a_compiled_operator_that_has_changed_is_refused():
    @asp.operator(asp.at_column("X"))
    def scaled(X):
        return asp.Reduction(factor * X)

    torch.compiler.reset()
    factor, [X] = 2, tensors((6, 3))
    compiled = torch.compile(lambda X: scaled(A, X), fullgraph=True, backend="aot_eager")
    assert_same_gradients(compiled(X), 2 * by_row(X[COL], torch.sum), [X])
    factor = 3
    with pytest.raises(asp.InputError, match="when it was compiled"):
        compiled(X)


@pytest.mark.parametrize("row", [[0, 3, 2], [0, 0, 2], [5, 0, 0]])
def test_the_second_derivatives_of_a_product_at_zeros(row):
    P, x = asp.SparseTensor(np.ones((1, 3))), torch.tensor(row, dtype=torch.float64)

    def product(x):
        return asp.gspmm(P, x[:, None], message=lambda x, e: x, reduce=np.multiply).sum()

    hessian = torch.autograd.functional.hessian
    torch.testing.assert_close(hessian(product, x), hessian(lambda x: x[0] * x[1] * x[2], x))
