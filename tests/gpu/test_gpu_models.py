"""Accelerated models against the originals, on graphs that stay on the GPU."""

import copy

import pytest
import torch
from torch_geometric import nn as gnn
from torch_geometric.nn import GATConv, GCNConv, GINConv, SAGEConv

from autosparse.torch import accelerate


class GatedDifference(gnn.MessagePassing):
    def __init__(self):
        super().__init__(aggr="max")
        self.gate, self.scale = torch.nn.Linear(16, 8), torch.nn.Parameter(torch.rand(8))

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return torch.sigmoid(self.gate(torch.cat([x_i, x_j], -1))) * (x_j - 0.5 * x_i) * self.scale


LAYERS = {
    "gcn": lambda: GCNConv(8, 16),
    "gcn without loops": lambda: GCNConv(8, 16, add_self_loops=False),
    "gat": lambda: GATConv(8, 4, heads=4),
    "sage": lambda: SAGEConv(8, 16),
    "gin": lambda: GINConv(torch.nn.Linear(8, 16)),
    "gatv2": lambda: gnn.GATv2Conv(8, 4, heads=4),
    "transformer": lambda: gnn.TransformerConv(8, 4, heads=4, bias=False),
    "appnp": lambda: gnn.APPNP(3, 0.1),
    "a user's own": GatedDifference,
}


def both(layer, inputs, device):
    """Return the accelerated layer and the original."""
    original = layer.to(device)
    fast = accelerate(copy.deepcopy(original), inputs, measure=False)
    assert any(layer.replaced for layer in fast.autosparse_report), fast.autosparse_report
    return fast, original


def step(layer, *inputs):
    """Return a layer's result, and the gradients of its inputs and parameters."""
    result = layer(*inputs)
    leaves = [tensor for tensor in (*inputs, *layer.parameters()) if tensor.requires_grad]
    return [result, *torch.autograd.grad(result.square().sum(), leaves)]


def assert_close(ours, theirs):
    for result, expected in zip(ours, theirs, strict=True):
        assert (result - expected).norm() <= 1e-3 * expected.norm()


@pytest.fixture
def inputs(coords, device):
    return torch.randn(60, 8, device=device, requires_grad=True), torch.tensor(coords, device=device)


@pytest.mark.parametrize("name", LAYERS)
def test_a_training_step_matches_and_never_waits(name, inputs, device, no_waits):
    fast, original = both(LAYERS[name](), inputs, device)
    x, edges = inputs
    for graph in (edges, edges[:, :700].flip(0)):  # not even for a new graph
        with no_waits():
            ours = step(fast, x, graph)
        assert_close(ours, step(original, x, graph))


def test_attention_dropout_never_waits(inputs, device, no_waits):
    fast, original = both(GATConv(8, 4, heads=4, dropout=0.5), inputs, device)
    step(fast, *inputs)
    with no_waits():
        results = [step(fast, *inputs)[0] for _ in range(8)]
    expected = original.eval()(*inputs)
    assert (sum(results) / 8 - expected).norm() < 0.6 * (results[0] - expected).norm()


def test_a_csr_adjacency(inputs, device):
    x, edges = inputs
    adjacency = torch.sparse_coo_tensor(edges.flip(0), x.new_ones(720), (60, 60)).coalesce().to_sparse_csr()
    fast, original = both(LAYERS["gin"](), (x, adjacency), device)
    assert_close(step(fast, x, adjacency), step(original, x, adjacency))


@pytest.mark.parametrize("name", ["gcn", "gat", "sage"])
def test_a_graph_that_is_changed_behind_torchs_back(name, inputs, device):
    fast, original = both(LAYERS[name](), inputs, device)
    step(fast, *inputs)
    inputs[1].data[0] = inputs[1].data[0].roll(1)
    assert_close(step(fast, *inputs), step(original, *inputs))


def test_edge_weights_that_are_learnt(inputs, device):
    x, edges = inputs
    edges = edges[:, edges[0] != edges[1]]  # of duplicate loops, PyG takes any one's weight
    edges[:, :3] = torch.arange(3, device=device)
    inputs = x, edges, torch.rand(edges.shape[1], device=device, requires_grad=True)
    fast, original = both(GCNConv(8, 16, improved=True), inputs, device)
    assert_close(step(fast, *inputs), step(original, *inputs))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_module_that_holds_a_sparse_tensor(layout, inputs, device):
    class Product(torch.nn.Module):
        def __init__(self, matrix):
            super().__init__()
            self.matrix = matrix

        def forward(self, x):
            return torch.sparse.mm(self.matrix, x)

    x, edges = inputs
    dense = torch.zeros(60, 60, device=device).index_put(tuple(edges), x.new_ones(())) * torch.rand(
        60, 1, device=device
    )
    fast = accelerate(Product(dense.to_sparse(layout=layout)), x, measure=False)
    assert fast.autosparse_report[0].replaced
    assert_close(step(fast, x), step(Product(dense.to_sparse(layout=layout)), x))


@pytest.mark.parametrize("name", ["gcn", "gat"])
def test_torch_compile(name, inputs, device, compile):
    fast, original = both(LAYERS[name](), inputs, device)
    assert_close(step(compile(fast), *inputs), step(original, *inputs))


@pytest.mark.usefixtures("real_gpu")
def test_torch_compile_with_cuda_graphs(inputs, device, compile):
    fast, original = both(LAYERS["gcn"](), inputs, device)
    compiled = compile(fast, mode="reduce-overhead")
    for _ in range(4):  # the third is the first replay
        inputs[1].copy_(inputs[1].flip(0))
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(step(compiled, *inputs), step(original, *inputs))
