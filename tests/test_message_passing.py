"""Users' own layers and graphs, traced, against a copy that PyG runs."""

import copy
import pickle

import pytest
import torch
import torch_geometric
from onnx.reference import ReferenceEvaluator
from test_accelerate import Smoothing, accelerate, mlp, seeded  # noqa: F401
from test_accelerate_state import kernel_calls, structure
from test_convolutions import EDGES, METADATA, NODES, assert_same_step, inputs_named, step
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric import nn as gnn
from torch_geometric.utils import add_self_loops, scatter, softmax

import autosparse.torch
from autosparse import InputError
from autosparse.torch import restore, timing
from autosparse.torch.message_passing import history

pytestmark = pytest.mark.filterwarnings("ignore:autosparse replaced no layer", "ignore:Converting sparse")


class Custom(gnn.MessagePassing):
    def __init__(self, function, **options):
        super().__init__(**options)
        self.function, self.scale = function, 0.5
        self.linear, self.vector = nn.Linear(16, 8), nn.Parameter(torch.randn(8))

    def forward(self, x, edge_index, weight=None):
        return self.propagate(edge_index, x=x, weight=weight)

    def message(self, x_i, x_j, weight, index):
        return self.function(self, x_i, x_j, weight, index)


def both(original, *inputs):
    return accelerate(copy.deepcopy(original), inputs), original


def example():
    return *inputs_named("x edges"), torch.rand(EDGES, 1, requires_grad=True)


def in_place(self, a, b, w, index):
    total = a + b
    before = total + w
    total *= self.vector
    return F.relu(total, inplace=True) + before


def edits_a_view(self, a, b, w, index):
    halves = b.view(-1, 2, 4)
    before = b + a
    halves[:, 0].mul_(3)
    return b + before + halves.flatten(1)


def without_gradient(self, a, b, w, index):
    total = a + b
    with torch.no_grad():
        gate = total.sigmoid()
    return gate * total


FUSED = {
    "linear": lambda self, a, b, w, index: self.linear(torch.cat([a, a - (b - a)], 1)).relu() * w,
    "numbers": lambda self, a, b, w, index: (2 - b) * self.scale + 1 / (3 + a**2),
    "on nodes": lambda self, a, b, w, index: F.gelu(b * self.vector) * w,
    "activations": lambda self, a, b, w, index: F.elu(a + b, 0.7) + F.silu(a - b),
    "one head": lambda self, a, b, w, index: softmax((a * b).sum(-1), index)[:, None] * b,
    "in place": in_place,
    "no_grad": without_gradient,
}
PARTLY_FUSED = {
    "softmax by its path": lambda self, a, b, w, index: torch_geometric.utils.softmax(a + b, index) * b,
    "across edges": lambda self, a, b, w, index: b - a.mean(0) + a.flip(0),
    "a branch on values": lambda self, a, b, w, index: a + b if b.max() > 0 else a,
    "dropout": lambda self, a, b, w, index: F.dropout(a + b, 0.5),
    "an edited view": edits_a_view,
}


@pytest.mark.parametrize("name", FUSED | PARTLY_FUSED)
def test_a_users_message(name):
    inputs = example()
    fast, original = both(Custom((FUSED | PARTLY_FUSED)[name]), *inputs)
    assert fast.autosparse_report[0].replaced
    assert bool(fast.autosparse_report[0].remark) == (name in PARTLY_FUSED)
    assert_same_step(fast, original, *inputs)


def test_attributes_modes_and_shapes_are_read_at_every_call():
    def message(self, a, b, w, index):
        return (a + b) * self.scale if self.training else b

    inputs = example()
    pair = both(Custom(message), *inputs)
    for change in (lambda m: m.train(), lambda m: setattr(m, "scale", 3), lambda m: m.eval()):
        for layer in pair:
            change(layer)
        assert_same_step(*pair, *inputs)
    assert_same_step(*pair, torch.randn(2, NODES, 8, requires_grad=True), inputs[1])
    for count in (0, 1):
        assert_same_step(*pair, inputs[0], inputs[1][:, :count])


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Doubling(Reversal):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


@pytest.mark.parametrize(
    "function", [Reversal.apply, Doubling.apply, lambda x: checkpoint(torch.tanh, x, use_reentrant=False)]
)
@pytest.mark.parametrize("only_in_training", [False, True])
def test_no_gradient_is_lost_where_tracing_cannot_follow(function, only_in_training):
    def message(self, a, b, w, index):
        return b if only_in_training and not self.training else function(b)

    inputs = example()
    assert_same_step(*both(Custom(message), *inputs), *inputs)


def test_a_layer_that_edits_what_its_message_read_is_skipped():
    def message(self, a, b, w, index):
        product = b * w
        w.add_(1)
        return product

    x, edges, weight = example()
    [line, _] = accelerate(Custom(message), (x, edges, weight.detach())).autosparse_report
    assert not line.replaced and "in place" in line.reason


def test_a_layer_that_edits_its_edges_between_two_steps():
    class Reversing(Custom):
        def forward(self, x, edge_index):
            edge_index = edge_index.clone()
            x = super().forward(x, edge_index)
            return super().forward(x, edge_index.copy_(edge_index.flip(0)))

    inputs = inputs_named("x edges")
    fast, original = both(Reversing(FUSED["numbers"]), *inputs)
    assert fast.autosparse_report[0].replaced
    with torch.no_grad():
        torch.testing.assert_close(fast(*inputs), original(*inputs))


def test_a_message_that_the_layer_keeps_is_an_ordinary_tensor():
    def message(self, a, b, w, index):
        self.kept = a + b
        return b

    inputs = example()
    fast, original = both(Custom(message), *inputs)
    assert_same_step(fast, original, *inputs)
    assert type(fast.kept) is torch.Tensor and fast.kept.requires_grad
    torch.testing.assert_close(fast.kept, original.kept)


@pytest.mark.parametrize("name", ["linear", "on nodes"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_node_that_no_edge_reads_reaches_no_gradient(name, value):
    x, edges, weight = example()
    pair = both(Custom(FUSED[name]), x, edges, weight)
    x.data[-1] = value
    assert_same_step(*pair, x, edges, weight)


class Residual(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, *graph):
        x = x.clone()
        x += self.conv(x, *graph).relu_()
        return x


@pytest.mark.parametrize("name", [*FUSED, "copy", "weighted"])
def test_a_layers_input_and_output_can_be_edited_before_backward(name):
    products = {"copy": lambda self, a, b, w, index: b, "weighted": lambda self, a, b, w, index: b * w}
    inputs = example()
    fast, original = both(Residual(Custom((FUSED | products)[name])), *inputs)
    assert fast.autosparse_report[0].replaced
    assert_same_step(fast, original, *inputs)


def hooks_what_it_used(self, a, b, w, index):
    product = a * b
    if b.requires_grad:
        b.register_hook(lambda gradient: -gradient)
    return product


def force(self, a, b, w, index):
    if not torch.is_grad_enabled():
        return a + b
    return torch.autograd.grad((a * b).square().sum(), b, create_graph=True)[0]


@pytest.mark.parametrize("message", [hooks_what_it_used, force])
def test_a_layer_that_asks_for_a_messages_gradient(message):
    inputs = example()
    assert_same_step(*both(Custom(message), *inputs), *inputs)


def test_the_gradient_of_returned_attention_weights():
    inputs, gradients = inputs_named("x edges"), []
    for layer in both(gnn.GATConv(8, 4, 2), *inputs):
        output, (_, weights) = layer(*inputs, return_attention_weights=True)
        gradients.append(torch.autograd.grad(output.square().sum(), weights))
    torch.testing.assert_close(*gradients)


def test_a_users_aggregation_and_reversed_flow():
    class Spread(Custom):
        def aggregate(self, inputs, index, dim_size):
            return scatter(inputs, index, 0, dim_size, "max") - scatter(inputs, index, 0, dim_size, "mean")

    inputs = example()
    fast, original = both(Spread(lambda self, a, b, w, index: b, flow="target_to_source"), *inputs)
    assert_same_step(fast, original, *inputs)
    assert kernel_calls(fast, *inputs) == 2


def test_a_cached_graph_is_not_changed_by_those_who_get_it():
    class Editing(Custom):
        def forward(self, x, edge_index):
            edge_index, _ = add_self_loops(edge_index, num_nodes=len(x))
            edge_index[0].add_(1).remainder_(len(x))
            return super().forward(x, edge_index)

    inputs = inputs_named("x edges")
    editing, attention = both(Editing(FUSED["numbers"]), *inputs), both(gnn.GATConv(8, 4, 2), *inputs)
    for _ in range(2):
        assert_same_step(*editing, *inputs)
        assert_same_step(*attention, *inputs, return_attention_weights=True)
        with torch.no_grad():
            ours, theirs = (layer(*inputs, return_attention_weights=True) for layer in attention)
        torch.testing.assert_close(ours, theirs)
        ours[1][0].numpy().fill(0)


def as_form(form, edges, shape):
    """`shape` is (targets, sources)."""
    if form == "EdgeIndex":
        return EdgeIndex(edges, sparse_size=shape[::-1]).sort_by("col")[0]
    matrix = torch.sparse_coo_tensor(edges.flip(0), torch.rand(edges.shape[1]) + 0.5, shape).coalesce()
    return matrix.to_sparse(layout=getattr(torch, f"sparse_{form}"))


@pytest.mark.parametrize("form", ["EdgeIndex", "csr", "csc", "coo"])
@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GINConv", "GATConv", "TransformerConv"])
def test_each_form_of_a_graph(name, form):
    if form == "csc" and name not in ("SAGEConv", "GINConv"):
        pytest.skip("PyG refuses CSC here")
    x, edges = inputs_named("x edges")
    arguments = {"GINConv": (nn.Linear(8, 8),), "GATConv": (8, 4, 2), "TransformerConv": (8, 4, 2)}
    inputs = x, as_form(form, edges, (NODES, NODES))
    fast, original = both(getattr(gnn, name)(*arguments.get(name, (8, 8))), *inputs)
    assert fast.autosparse_report[0].replaced, str(fast.autosparse_report)
    for _ in range(2):
        assert_same_step(fast, original, *inputs)
        if form != "EdgeIndex":
            inputs[1].values().numpy()[::2] *= 2
    if name in ("SAGEConv", "GINConv", "TransformerConv"):
        edges[1] %= 5
        assert_same_step(fast, original, (x, torch.randn(5, 8)), as_form(form, edges, (5, NODES)))


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])
def test_attention_with_edge_features(name):
    inputs = inputs_named("x edges attributes")
    fast, original = both(getattr(gnn, name)(8, 4, 2, edge_dim=8), *inputs)
    assert fast.autosparse_report[0].replaced and not fast.autosparse_report[0].remark
    assert_same_step(fast, original, *inputs)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_product_with_a_sparse_argument(layout):
    class Product(nn.Module):
        def forward(self, x, matrix):
            return torch.sparse.mm(matrix, x)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.product = Product()

        def forward(self, x, matrix):
            return self.product(x, matrix).relu()

    inputs = inputs_named("x")[0], (torch.rand(9, NODES) - 0.7).relu().to_sparse(layout=layout)
    fast, original = both(Model(), *inputs)
    assert [(layer.name, layer.replaced) for layer in fast.autosparse_report] == [("product", True)]
    assert_same_step(fast, original, *inputs)


def test_a_model_that_is_entered_by_another_method():
    [edges], original = inputs_named("edges"), gnn.LightGCN(NODES, 8, 2)
    fast = accelerate(copy.deepcopy(original), edges, method="get_embedding")
    assert kernel_calls(fast.get_embedding, edges) == 2
    torch.testing.assert_close(fast.get_embedding(edges), original.get_embedding(edges))
    with pytest.raises(InputError, match="method"):
        accelerate(fast, edges, method="encode")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_dropout_twice_on_a_new_graph(reentrant, monkeypatch):
    layer = accelerate(gnn.GATConv(8, 4, 2, dropout=0.5), inputs_named("x edges"))
    x, edges = inputs_named("x edges")
    results = []
    for large, call in ((1000, lambda: checkpoint(layer, x, edges, use_reentrant=reentrant)), (0, None)):
        monkeypatch.setattr(history, "_LARGE", large)
        torch.manual_seed(0)
        x.grad = None
        (call() if call else layer(x, edges)).square().sum().backward()
        results.append(x.grad)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "make",
    [
        lambda: gnn.GCNConv(8, 35),
        lambda: gnn.SAGEConv(8, 8, flow="target_to_source"),
        lambda: gnn.GINConv(nn.Linear(8, 8)),
        lambda: gnn.GATConv(8, 4, 2),
    ],
)
def test_a_small_graph_is_not_sorted_or_hashed_until_it_comes_again(make, monkeypatch):
    fast, original = both(make(), *inputs_named("x edges"))
    monkeypatch.setattr(history, "_HUGE", 1000)
    monkeypatch.setattr(history, "_LARGE", 1000)
    monkeypatch.setattr("autosparse.torch.memo.xxhash", None)
    for _ in range(2):
        inputs = inputs_named("x edges")
        assert_same_step(fast, original, *inputs)
    with pytest.raises(AttributeError, match="xxh3"):
        fast(*inputs)


@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("node", [-1, NODES, -(2**63)])
@pytest.mark.parametrize("make", [lambda: gnn.GINConv(nn.Linear(8, 8)), lambda: gnn.GCNConv(8, 8)])
def test_a_new_graph_with_a_node_that_does_not_exist(make, end, node, monkeypatch):
    fast = accelerate(make(), inputs_named("x edges"))
    monkeypatch.setattr(history, "_HUGE", 1000)
    x, edges = inputs_named("x edges")
    edges[end, 5] = node
    with pytest.raises(IndexError, match="below 14"):
        fast(x, edges)


def test_a_second_derivative_on_a_tiny_graph(monkeypatch):
    pair = both(gnn.SAGEConv(8, 8), *inputs_named("x edges"))
    monkeypatch.setattr(history, "_TINY", 1000)
    monkeypatch.setattr("autosparse.torch.memo.xxhash", None)
    (x, edges), results = inputs_named("x edges"), []
    for layer in pair:
        [first] = torch.autograd.grad(layer(x, edges).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), x))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


CAPTURED = {
    "gcn": lambda: gnn.GCNConv(8, 8),
    "gcn cached": lambda: gnn.GCNConv(8, 8, cached=True),
    "gat": lambda: gnn.GATConv(8, 4, 2),
    "sage": lambda: gnn.SAGEConv(8, 8),
    "graph": lambda: gnn.GraphConv(8, 8, aggr="mean"),
}


@pytest.mark.parametrize("name", [*CAPTURED, "transformer"])
def test_torch_compile_as_one_graph(name):
    layer = CAPTURED[name]() if name in CAPTURED else gnn.TransformerConv(8, 8)
    fast, original = both(layer, *inputs_named("x edges"))
    torch.compiler.reset()
    compiled = torch.compile(fast, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        inputs = inputs_named("x edges")
        assert_same_step(compiled, original, *inputs)
    assert (kernel_calls(compiled, *inputs) > 0) == (name in CAPTURED)


def test_torch_compile_leaves_the_code_between_layers_and_takes_other_modules():
    class Head(nn.Module):
        def forward(self, x):
            return x.sin().cos()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.head = gnn.GCNConv(8, 8), gnn.TransformerConv(8, 8), Head()

        def forward(self, x, edges):
            return self.head(self.second(self.first(x, edges).relu(), edges))

    def backend(graph, example):
        compiled_calls.extend(node.target for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    inputs, compiled_calls = inputs_named("x edges"), []
    fast, original = both(Model(), *inputs)
    torch.compiler.reset()
    compiled = torch.compile(fast, backend=backend)
    assert_same_step(compiled, original, *inputs)
    assert compiled_calls == ["sin", "cos"] and kernel_calls(compiled, *inputs) == 3


def test_restore_puts_every_kind_of_layer_back():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.pruned, self.conv, self.smoothing = mlp(True), gnn.GCNConv(8, 8), Smoothing(torch.sparse_coo)

        def forward(self, x, edges):
            return self.smoothing(self.conv(self.pruned(x), edges))

    model, inputs = Model(), (torch.randn(12, 40), torch.randint(12, (2, 50)))
    before, expected = structure(model), step(model, *inputs)
    assert kernel_calls(accelerate(model, inputs), *inputs) == 4
    assert kernel_calls(pickle.loads(pickle.dumps(model.conv)), torch.randn(12, 8), inputs[1]) == 1
    assert restore(model) is model and structure(model) == before and kernel_calls(model, *inputs) == 0
    torch.testing.assert_close(step(model, *inputs), expected, rtol=0, atol=0)
    torch.jit.script(model.conv)


def test_a_restored_model_can_be_scripted_and_exported_to_onnx():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.pruned, self.first, self.second = mlp(False), gnn.SAGEConv(8, 8), gnn.GraphConv(8, 4)

        def forward(self, x, edges):
            return self.second(self.first(self.pruned(x), edges).relu(), edges)

    example, (x, edges) = ((torch.randn(12, 40), torch.randint(12, (2, 50))) for _ in range(2))
    model = accelerate(Model().eval(), example)
    assert kernel_calls(model, x, edges) == 3
    expected = model(x, edges)
    restore(model)
    torch.testing.assert_close(torch.jit.script(model)(x, edges), expected)
    program = torch.onnx.export(model, example, dynamo=True, verbose=False)
    [result] = ReferenceEvaluator(program.model_proto).run(None, {"x": x.numpy(), "edges": edges.numpy()})
    torch.testing.assert_close(torch.from_numpy(result), expected)


def test_only_a_faster_replacement_stays(monkeypatch):
    def seconds(module, call, inputs=()):
        call()
        traced = [m for m in module.modules() if hasattr(m, "original_class")]
        return 1 + sum(-0.5 if isinstance(m, gnn.GCNConv) else 0.25 for m in traced)

    monkeypatch.setattr(timing, "time_step", seconds)
    steps = [(gnn.GCNConv(8, 8), "x, edges -> x"), (gnn.SAGEConv(8, 8), "x, edges -> x")]
    model = autosparse.torch.accelerate(gnn.Sequential("x, edges", steps), inputs_named("x edges"))
    first, second, last = str(model.autosparse_report).splitlines()
    assert first.startswith("replaced module_0 (GCNConv): 2.00x")
    assert second.startswith("skipped  module_1 (SAGEConv): 0.80x; it is not clearly faster")
    assert last == "whole model: 2.00x, forward and backward"
    assert type(model.module_1) is gnn.SAGEConv and type(model.module_0) is not gnn.GCNConv


def test_measuring_changes_no_state():
    model, inputs = gnn.GINConv(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))), inputs_named("x edges")
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert autosparse.torch.accelerate(model, inputs).autosparse_report[0].gain > 0
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state) and all(m.training for m in model.modules())
    assert all(tensor.grad is None for tensor in (inputs[0], *model.parameters()))


def test_a_model_that_was_made_heterogeneous():
    steps = [
        (gnn.SAGEConv(8, 8), "x, edges -> x"),
        (gnn.GATConv(8, 4, 2, add_self_loops=False), "x, edges -> x"),
    ]
    inputs = inputs_named("x_dict edges_dict")
    fast, original = both(gnn.to_hetero(gnn.Sequential("x, edges", steps), METADATA), *inputs)
    assert kernel_calls(fast, *inputs) == 4
    assert_same_step(fast, original, *inputs)


def test_one_softmax_for_all_heads():
    def message(self, a, b, w, index):
        return (softmax((a * b).sum(-1), index).view(-1, 1, 1) * b.view(-1, 2, 4)).flatten(1)

    class Heads(Custom):
        def message(self, x_i, x_j, index):
            return softmax((x_i * x_j).sum(-1)[:, 0], index).view(-1, 1, 1) * x_j

    inputs = example()
    assert_same_step(*both(Custom(message), *inputs), *inputs)
    inputs = torch.randn(NODES, 2, 4, requires_grad=True), inputs[1]
    assert_same_step(*both(Heads(None, node_dim=0), *inputs), *inputs)


@pytest.mark.parametrize("name", ["GATv2Conv", "SGConv"])
def test_inference_mode_and_autocast(name):
    fast, original = both(getattr(gnn, name)(8, 8).eval(), *inputs_named("x edges"))
    with torch.inference_mode():
        inputs = inputs_named("x edges")
        for _ in range(2):
            torch.testing.assert_close(fast(*inputs), original(*inputs))
    with torch.autocast("cpu", torch.bfloat16):
        inputs = inputs_named("x edges")
        torch.testing.assert_close(fast(*inputs), original(*inputs), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("name", ["SAGEConv", "GCNConv", "GATv2Conv"])
def test_torch_export(name):
    inputs, others = inputs_named("x edges"), inputs_named("x edges")
    fast, original = both(getattr(gnn, name)(8, 8), *inputs)
    program = torch.export.export(fast, inputs)
    assert ("autosparse" in str(program.graph)) == (name != "GATv2Conv")
    torch.testing.assert_close(program.module()(*others), original(*others))
