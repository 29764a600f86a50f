"""`accelerate` changes nothing but the layers that it reports, and nothing at all if it fails."""

import copy
import pickle
import random
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from test_accelerate import CONVOLUTIONS, Smoothing, accelerate, assert_alike, graph, mlp, seeded, twins  # noqa: F401
from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import prune
from torch_geometric import nn as gnn
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.explain import Explainer, GNNExplainer

from autosparse.dispatch import usage
from autosparse.torch.example import Example
from autosparse.torch.layer_kernels import timing_products


def replaced(model):
    return [layer.name for layer in model.autosparse_report if layer.replaced]


def kernel_calls(model, *inputs, **named):
    with usage.recording() as uses, timing_products() as products:
        model(*inputs, **named)
    return len(uses) + len(products)


LAZY = {
    "gcn": lambda: gnn.GCNConv(-1, 4, cached=True),
    "sage": lambda: gnn.SAGEConv((-1, -1), 4),
    "gat": lambda: gnn.GATConv(-1, 4),
    "batch norm": lambda: gnn.GINConv(nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(4))),
}


@pytest.mark.parametrize("name", LAZY)
def test_lazy_modules_are_initialised_as_by_a_first_call(name):
    example, models = graph(12, 40), []
    for _ in range(4):
        torch.manual_seed(1)
        models.append(LAZY[name]())
    torch.manual_seed(5)
    fast = [accelerate(model, example) for model in models[:2]]
    state = torch.get_rng_state()
    torch.manual_seed(5)
    for model, original in zip(fast, models[2:], strict=True):
        original.eval()(*example)
        torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
        assert replaced(model) == [""] and all(module.training for module in model.modules())
        assert getattr(model, "_cached_edge_index", None) is None
    assert torch.equal(torch.get_rng_state(), state)


def test_a_lazy_module_that_is_not_called_stays_lazy():
    model = Smoothing(torch.sparse_coo)
    model.spare = nn.LazyBatchNorm1d()
    accelerate(model, torch.randn(12, 8))
    assert replaced(model) == [""] and is_lazy(model.spare.running_mean)


@pytest.mark.parametrize("masked", [False, True])
def test_a_transformer_with_a_padding_mask(masked):
    def make():
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2).eval()
        for layer in model.layers:
            prune.l1_unstructured(layer.linear1, "weight", 0.9)
            if not masked:
                prune.remove(layer.linear1, "weight")
        return model

    padding = torch.arange(5) >= torch.tensor([[5], [3], [1]])
    example = {"src": torch.randn(3, 5, 32), "src_key_padding_mask": padding}
    models = twins(make, example["src"], None, padding)
    assert replaced(models[0]) == ["layers.0.linear1", "layers.1.linear1"]
    assert_alike(models, **example)
    with torch.no_grad():
        torch.testing.assert_close(*(model(**example) for model in models))
        assert kernel_calls(models[0], **example) == 2


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_as_the_example(layout):
    x = torch.nested.nested_tensor([torch.randn(3, 40), torch.randn(1, 40)], layout=layout)
    models = twins(lambda: mlp(True), x)
    results = []
    for model in models:
        output = torch.cat(model(x).unbind())
        results.append((output, torch.autograd.grad(output.square().sum(), list(model.parameters()))))
    torch.testing.assert_close(*results)


@dataclass(slots=True)
class Sample:
    x: torch.Tensor
    edge_index: torch.Tensor
    lock: object


class Overwriting(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = gnn.GCNConv(8, 12)
        self.register_buffer("adjacency", torch.eye(12).to_sparse())

    def forward(self, data):
        data.edge_index.add_(1)
        data.x = self.adjacency @ self.conv(data.x.mul_(2), data.edge_index)
        return data


@pytest.mark.parametrize("holder", [Data, lambda x, edges: Sample(x, edges, threading.Lock())])
def test_a_forward_that_edits_its_argument(holder):
    x, edges = graph(12, 40)
    data = holder(computed := x.clone().requires_grad_().clone(), edges.clone())
    assert replaced(accelerate(Overwriting(), data)) == ["", "conv"]
    assert data.x is computed and torch.equal(data.x, x) and torch.equal(data.edge_index, edges)


def test_a_forward_that_edits_a_batch_of_graphs():
    x, edges = graph(12, 40)
    batch = Batch.from_data_list([Data(x, edges)])
    assert replaced(accelerate(Overwriting(), batch)) == ["", "conv"]
    assert torch.equal(batch.x, x) and torch.equal(batch.edge_index, edges)


def test_a_model_that_is_compiled_already():
    x, original = torch.randn(5, 40), mlp(False).eval()
    model = torch.compile(copy.deepcopy(original), backend="eager")
    model(x)
    assert replaced(accelerate(model, x)) == ["_orig_mod.0"]
    assert_alike([model, original], x)


def test_a_lazy_model_that_overwrites_hetero_data():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = gnn.HeteroDictLinear(-1, 6, types=["user", "item"])
            self.conv = gnn.HeteroConv({("user", "buys", "item"): gnn.SAGEConv((-1, -1), 3)})

        def forward(self, data):
            data["item"].x = self.conv(self.project(data.x_dict), data.edge_index_dict)["item"]
            return data

    data, (x, edges) = HeteroData(), graph(12, 40)
    data["user"].x, data["item"].x, data["user", "buys", "item"].edge_index = x, x, edges
    model = accelerate(Model(), data)
    weights = copy.deepcopy(model.state_dict())
    assert data["item"].x is x and kernel_calls(model, data) == 1
    torch.testing.assert_close(model.state_dict(), weights)


class Stateful(nn.Module):
    """It changes every kind of state that it has, and then calls `interrupt`."""

    def __init__(self, interrupt=lambda: None):
        super().__init__()
        self.layers, self.norm, self.head = mlp(True), nn.LazyBatchNorm1d(), nn.LazyLinear(8)
        self.scale = nn.Parameter(torch.ones(()))
        self.register_buffer("adjacency", torch.eye(5).to_sparse())
        self.register_buffer("total", torch.zeros(()))
        self.calls, self.history, self.interrupt = 0, [], interrupt
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        self.history.append(x)
        self.total = self.total + 1
        self.scale.data.mul_(2)
        self.adjacency.mul_(2)
        noise = torch.rand(8) + torch.rand(8, generator=self.generator) + random.random() + np.random.rand()
        y = self.adjacency @ self.head(self.norm(self.layers(x.mul_(2))))
        self.interrupt()
        return y * self.scale + noise + self.calls + len(self.history) + self.total

    def state(self):
        tensors = self.scale, self.total, self.adjacency.to_dense().sum(), self.generator.get_state().sum()
        return self.calls, len(self.history), [tensor.item() for tensor in tensors]


def structure(model):
    return [
        (type(m), m.training, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
        for m in model.modules()
    ]


def random_state():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


def test_a_stateful_model_is_replaced_and_keeps_its_state():
    model = Stateful()
    before = model.state()
    accelerate(model, torch.ones(5, 40))
    assert (replaced(model), model.state()) == (["", "layers.0"], before)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_step", range(7))
def test_a_failure_at_any_step_leaves_everything_as_it_was(error, failing_step, monkeypatch):
    steps = iter(range(7))

    def interrupt(*args):
        if next(steps) == failing_step:
            raise error

    monkeypatch.setattr(Example, "tune", interrupt)
    model, x = Stateful(interrupt), torch.ones(5, 40)
    before, weight = (model.state(), structure(model), random_state()), model.head.weight
    with pytest.raises(error):
        accelerate(model, x, budget=1, frozen=True)
    assert (model.state(), structure(model), random_state()) == before
    assert is_lazy(weight) and is_lazy(model.norm.running_mean) and x.max() == 1
    assert torch.overrides._get_current_function_mode() is None
    model.interrupt = lambda: None
    assert model(x).shape == (5, 8) and model.head.weight is weight


def test_an_interrupted_call_leaves_no_mode_behind():
    def interrupt():
        raise KeyboardInterrupt

    model = accelerate(Stateful(), torch.ones(5, 40))
    model.interrupt = interrupt
    with pytest.raises(KeyboardInterrupt):
        model(torch.ones(5, 40))
    assert torch.overrides._get_current_function_mode() is None


def test_a_module_with_a_sparse_buffer_can_be_copied_and_compiled():
    x = torch.randn(12, 8)
    fast, original = twins(lambda: Smoothing(torch.sparse_coo), x)
    assert_alike([torch.compile(fast, backend="eager"), original], x)
    copies = copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))
    fast.linear.weight.data.zero_()
    for model in copies:
        assert_alike([model, original], x)
        assert kernel_calls(accelerate(model, x), x) == 2


def assert_alike_under_autocast(models, dtype, *inputs):
    with torch.autocast("cpu", dtype):
        ours, theirs = (model.eval()(*inputs) for model in models)
    torch.testing.assert_close(ours, theirs, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["gcn", "sage", "gin", "gat"])
def test_graph_layers_under_autocast(name, dtype):
    def make():
        layers = [(nn.Linear(8, 8), "x -> x"), (CONVOLUTIONS[name](), "x, edges -> x")]
        return gnn.Sequential("x, edges", [*layers, (torch.Tensor.float, "x -> x")])

    example = graph(30, 200)
    with torch.autocast("cpu", dtype):
        models = twins(make, *example)
        models[0](*example).sum().backward()
    assert replaced(models[0]) == ["module_1"]
    assert all(parameter.grad is not None for parameter in models[0].parameters())
    assert_alike_under_autocast(models, dtype, *example)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("product", [torch.matmul, torch.mm, torch.sparse.mm, torch.spmm])
def test_a_sparse_product_has_the_dtype_that_autocast_gives_it(product, dtype):
    class Product(Smoothing):
        def forward(self, x):
            return product(self.adjacency, x)

    x = torch.randn(12, 8)
    models = twins(lambda: Product(torch.sparse_coo), x)
    assert replaced(models[0]) == [""]
    assert_alike_under_autocast(models, dtype, x)


def test_autocast_inside_the_forward():
    class Mixed(Smoothing):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return (self.adjacency @ x).float()

    assert replaced(accelerate(Mixed(torch.sparse_coo), torch.randn(12, 8))) == [""]


@pytest.mark.parametrize("name", ["gcn", "sage", "gin", "gat"])
def test_the_kernels_return_after_an_explanation(name):
    def explain(model):
        torch.manual_seed(3)
        config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
        explainer = Explainer(model, GNNExplainer(epochs=3), "model", config, edge_mask_type="object")
        return explainer(*example, index=0).edge_mask

    example = graph(12, 40)
    fast, original = twins(CONVOLUTIONS[name], *example)
    for _ in range(2):
        torch.testing.assert_close(explain(fast), explain(original))
        assert kernel_calls(fast, *example) == 1
    assert kernel_calls(pickle.loads(pickle.dumps(fast)), *example) == 1
    fast.decomposed_layers = 2
    fast.decomposed_layers = 1
    assert kernel_calls(fast, *example) == 1
    assert kernel_calls(accelerate(original, example), *example) == 1


def test_a_second_call_replaces_nothing_more():
    model = mlp(True)
    model.register_buffer("unused", torch.eye(3).to_sparse())
    for _ in range(2):
        assert replaced(accelerate(model, torch.randn(5, 40))) == ["0"]


def test_the_latest_call_decides_whether_weights_are_frozen():
    x, model = torch.randn(5, 40), mlp(False).eval()
    for frozen in (False, True, False):
        before = accelerate(model, x, frozen=frozen)(x)
        model[0].weight.data.neg_()
        assert torch.equal(model(x), before) == frozen
