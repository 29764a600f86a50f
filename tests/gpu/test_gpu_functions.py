"""The functions, their gradients and their streams, against dense float64 arithmetic."""

import gc

import numpy as np
import pytest
import torch

import autosparse as asp

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def assert_close(result, expected):
    assert result.shape == expected.shape
    error = (result.double() - expected).norm() / expected.norm()
    assert error <= TOLERANCES[result.dtype]


def by_row(row, messages, reduce="sum"):
    index = row.reshape(-1, *[1] * (messages.dim() - 1)).expand_as(messages)
    return messages.new_zeros(60, *messages.shape[1:]).scatter_reduce(
        0, index, messages, reduce, include_self=False
    )


def softmax(row, scores):
    weights = scores.exp()
    return weights / by_row(row, weights)[row]


# For each function: the shapes of its dense operands, a call, and the same from the rows, columns and values.
FUNCTIONS = {
    "spmv": ([(60,)], lambda A, x: A @ x, lambda i, j, v, x: by_row(i, v * x[j])),
    "spmm": ([(60, 32)], lambda A, X: A @ X, lambda i, j, v, X: by_row(i, v[:, None] * X[j])),
    "linear": ([(5, 60)], lambda A, X: X @ A, lambda i, j, v, X: by_row(j, v[:, None] * X.T[i]).T),
    "sddmm": (
        [(60, 16), (60, 16)],
        lambda A, U, V: asp.sddmm(A, U, V).values,
        lambda i, j, v, U, V: v * (U[i] * V[j]).sum(1),
    ),
    "softmax": ([], lambda A: asp.softmax(A).values, lambda i, j, v: softmax(i, v)),
    "max": (
        [(60, 8)],
        lambda A, X: asp.gspmm(A, X, message="mul", reduce="max"),
        lambda i, j, v, X: by_row(i, v[:, None] * X[j], "amax"),
    ),
    "max of a sum of products": (  # whose gradient needs each kernel to round it alike
        [(60, 8)],
        lambda A, X: asp.gspmm(A, X, message=lambda x, e: x * e + x * x, reduce="max"),
        lambda i, j, v, X: by_row(i, v[:, None] * X[j] + X[j] * X[j], "amax"),
    ),
    "add": ([(60, 60)], lambda A, D: A + D, lambda i, j, v, D: D.index_put((i, j), v, accumulate=True)),
}


def leaves(A, shapes, device, dtype=torch.float32):
    """Return the values and operands, and their float64 copies."""
    arrays = [torch.tensor(A.values), *map(torch.randn, shapes)]
    given = [array.to(device, dtype).requires_grad_() for array in arrays]
    return given, [array.detach().double().requires_grad_() for array in given]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients(name, A, coords, device, no_waits):
    shapes, function, reference = FUNCTIONS[name]
    given, exact = leaves(A, shapes, device)
    expected = reference(*torch.tensor(coords, device=device), *exact)
    upstream = torch.randn(expected.shape, device=device)

    def step():
        result = function(A.with_values(given[0]), *given[1:])
        return result, *torch.autograd.grad(result, given, upstream)

    step()
    with no_waits():
        results = step()
    for ours, theirs in zip(
        results, (expected, *torch.autograd.grad(expected, exact, upstream.double())), strict=True
    ):
        assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_dtypes_with_values_from_the_host(dtype, A, coords, device):
    _, (values, X) = leaves(A, [(60, 32)], device, dtype)
    expected = FUNCTIONS["spmm"][2](*torch.tensor(coords, device=device), values, X)
    B, X = A.astype(str(dtype).removeprefix("torch.")), X.detach().to(dtype)
    for _ in range(2):  # the second call is a prepared one
        assert_close(B @ X, expected)


def test_any_layout_of_the_operand_and_the_output(A, device):
    X = torch.randn(60, 32, device=device)
    expected = (A @ X).double()
    not_aligned = X.new_empty(X.numel() + 1)[1:].view(X.shape).copy_(X)
    for other in (not_aligned, X.T.contiguous().T):
        assert_close(A @ other, expected)
        assert_close(asp.spmm(A, other.clone(), out=other), expected)
    assert_close(asp.spmm(A, X, out=X), expected)


def test_cupy(A, coords, cupy):
    X = np.random.RandomState(2).rand(60, 32).astype(np.float32)
    made_there = asp.SparseTensor.from_coo(cupy.array(coords), cupy.array(A.values), shape=A.shape)
    np.testing.assert_equal(made_there.coords, A.coords)
    for matrix in (A, A, made_there, made_there):
        result = matrix @ cupy.array(X)
        assert isinstance(result, cupy.ndarray)
        np.testing.assert_allclose(result.get(), A.to_scipy() @ X, atol=1e-4)


def test_a_matrix_from_coordinates_on_the_gpu(A, coords, device):
    pattern = asp.SparseTensor.from_coo(torch.tensor(coords, device=device), shape=A.shape).pattern
    assert pattern.fingerprint == A.pattern.fingerprint
    np.testing.assert_equal(pattern.coords(), coords)
    with pytest.raises(asp.InputError, match="outside the 50 rows"):
        asp.SparseTensor.from_coo(torch.tensor(coords, device=device), shape=(50, 60))


def test_segments(coords, device, no_waits):
    ids, indices = torch.tensor(coords[:, np.argsort(coords[0], kind="stable")], device=device)
    data = torch.randn(60, 16, device=device, requires_grad=True)
    exact = data.detach().double().requires_grad_()
    expected = by_row(ids, exact[indices], "mean")
    assert_close(asp.segment_mean(data.detach(), indices, ids, 60), expected)
    with no_waits():
        [gradient] = torch.autograd.grad(asp.segment_mean(data, indices, ids, 60).square().sum(), data)
    assert_close(gradient, *torch.autograd.grad(expected.square().sum(), exact))
    with pytest.raises(asp.InputError, match="must be sorted"):
        asp.segment_mean(data.detach(), indices, ids.flip(0), 60)


def test_values_that_an_optimizer_has_changed_are_refused(A, device):
    (values, X), _ = leaves(A, [(60, 32)], device)
    B = A.with_values(values)
    (B @ X).sum().backward()
    torch.optim.SGD([values], 0.1).step()
    with pytest.raises(asp.InputError, match="have changed since"):
        B @ X


def test_torch_compile(A, coords, device, compile):
    given, exact = leaves(A, [(60, 32)], device)
    result = compile(lambda values, X: asp.spmm(A.with_values(values), X).square())(*given)
    expected = FUNCTIONS["spmm"][2](*torch.tensor(coords, device=device), *exact).square()
    gradients = torch.autograd.grad(result.sum(), given), torch.autograd.grad(expected.sum(), exact)
    for ours, theirs in ((result, expected), *zip(*gradients, strict=True)):
        assert_close(ours, theirs)
    assert torch.Tag.cudagraph_unsafe in torch.ops.autosparse.apply.default.tags


@pytest.mark.usefixtures("real_gpu")
def test_a_call_waits_its_turn_on_a_side_stream(A, device):
    X = torch.randn(60, 32, device=device)
    expected = (A @ X).double()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(X)
        torch.cuda._sleep(50_000_000)
        assert_close(A @ late.copy_(X), expected)


@pytest.mark.usefixtures("real_gpu")
def test_a_call_waits_its_turn_on_a_cupy_stream(A, cupy):
    X = cupy.random.rand(60, 32, dtype="float32")
    expected, large = (A @ X).get(), cupy.ones((4096, 4096), "float32")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        late = cupy.zeros_like(X)
        for _ in range(200):
            large += 1
        late += X
        np.testing.assert_array_equal((A @ late).get(), expected)


@pytest.mark.usefixtures("real_gpu")
def test_a_prepared_call_can_be_captured(A, device):
    X = torch.randn(60, 32, device=device)
    expected = (A @ X).double()
    gc.collect()  # an earlier test's matrix may wait as it is freed, which would spoil the capture
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = A @ X
    X *= 2
    graph.replay()
    assert_close(result, 2 * expected)
