"""The op on a caller's pattern that is on the GPU, which is sorted there. The stand-in runs it."""

from functools import partial

import numpy as np
import pytest
import torch
from cases import CASES, assert_result
from stand_in.arrays import pose_torch
from support import generator_for, random_matrix
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

import autosparse as asp
from autosparse.backends.cuda import unpacked
from autosparse.ops import OPERATORS, operator_named
from autosparse.torch import accelerate, device_graphs
from autosparse.torch.ops import Matrix

SPMM = OPERATORS["spmm"].bind(1).json


@pytest.fixture(autouse=True)
def on_gpu(stand_in, monkeypatch):
    """Pieces are short, so that small matrices have rows on both sides of every limit."""
    pose_torch(partial(monkeypatch.setattr, raising=False))
    monkeypatch.setattr(unpacked, "_LEAST_PIECE", 8)
    monkeypatch.setattr(unpacked, "_STEPS_IN_PIECE", 0)
    monkeypatch.setattr(unpacked, "_specs", {})
    monkeypatch.setattr(device_graphs, "_tuned", {})
    monkeypatch.setattr("autosparse.torch.ops.kernels_for", None)
    device_graphs._prepare.cache_clear()
    yield
    device_graphs._prepare.cache_clear()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_contract(case):
    rng = generator_for(str(case), "unpacked")
    operator = operator_named(case.op).bind(len(case.shapes), **case.params)
    for shape in ((43, 31, 300), (20, 9, 140), (4, 3, 0)):
        A = case.tensor(random_matrix(rng, *shape), rng, "float32")
        operands, matrix = (
            case.operands(A, rng, "float32"),
            Matrix([torch.tensor(np.array(A.coords))], *A.shape),
        )
        result = matrix.apply(operator.json, torch.tensor(A.values), *map(torch.tensor, operands)).numpy()
        assert_result(A.with_values(result) if operator.formula.sparse else result, case, A, operands)


def test_rows_of_every_length_at_every_offset():
    lengths = np.random.default_rng(0).permutation(np.repeat(np.arange(26), 8))
    row = torch.tensor(np.repeat(np.arange(len(lengths)), lengths))
    matrix = Matrix([torch.stack([row, row % 3])], len(lengths), 3)
    assert matrix.apply(SPMM, None, torch.ones(3, 4))[:, 0].tolist() == lengths.tolist()


def test_csr_and_its_transpose():
    A = random_matrix(np.random.default_rng(0), 20, 20, 150)
    S, X, pattern = A.to_scipy(), torch.randn(20, 4), A.pattern
    for arrays, values in (
        ((S.indptr, S.indices), S.data),
        ((pattern.indptr, pattern.indices, pattern.order), A.values),
    ):
        matrix, values = Matrix(list(map(torch.tensor, arrays)), 20, 20), torch.tensor(values)
        np.testing.assert_allclose(matrix.apply(SPMM, values, X), S @ X.numpy(), atol=1e-5)
        np.testing.assert_allclose(matrix.T.apply(SPMM, values, X), S.T @ X.numpy(), atol=1e-5)


@pytest.mark.parametrize(
    ("pattern", "error", "cause"),
    [
        ([[[0, 3], [0, 0]]], RuntimeError, "outside the matrix"),
        ([[[0, 0], [0, -1]]], RuntimeError, "outside the matrix"),
        ([[[0, 0], [0, 2**32]]], RuntimeError, "outside the matrix"),
        ([[0, 2, 1, 2], [0, 0]], RuntimeError, "indptr must rise"),
        ([[0, 2], [0, 0]], asp.InputError, "4 elements"),
        ([[[0, 0]]], asp.InputError, "shape"),
        ([[[0.0], [0.0]]], asp.InputTypeError, "integers"),
    ],
)
def test_a_bad_pattern_reaches_no_kernel(pattern, error, cause, stand_in):
    launches = stand_in.launches
    with pytest.raises(error, match=cause):
        Matrix(list(map(torch.tensor, pattern)), 3, 3).apply(SPMM, None, torch.ones(3, 4))
    assert stand_in.launches == launches


def test_accelerate_tunes_the_schedule():
    x, edges = torch.randn(30, 8), torch.randint(30, (2, 300))
    layer = SAGEConv(8, 8).eval()
    expected = layer(x, edges)
    torch.testing.assert_close(accelerate(layer, (x, edges), budget=1, measure=False)(x, edges), expected)
    [config] = device_graphs._tuned.values()
    assert unpacked.UNPACKED.admits(config)


@pytest.mark.parametrize("layer", [GCNConv(8, 8), GATConv(8, 8)], ids=["gcn", "gat"])
def test_an_edge_to_a_node_that_does_not_exist_is_refused(layer):
    x, edges = torch.randn(30, 8), torch.randint(29, (2, 300))
    fast = accelerate(layer, (x, edges), measure=False)
    edges[1, 0] = 30
    with pytest.raises((RuntimeError, IndexError), match=r"outside the matrix|out of bounds"):
        fast(x, edges)


def test_values_that_have_changed_unseen_are_refused():
    A = random_matrix(np.random.default_rng(0), 20, 20, 150)
    weights = torch.ones(A.nnz, requires_grad=True)
    B = A.with_values(weights)
    weights.data += 1
    with pytest.raises(RuntimeError, match="have changed since"):
        B @ torch.ones(20, 4)
