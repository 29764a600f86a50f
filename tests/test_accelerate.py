"""An accelerated model against a copy of the original, as both are used and changed."""

import copy
import pickle
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import logged
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import GATConv, GCNConv, GINConv, SAGEConv

import autosparse.torch
from autosparse.backends.cpu.program import CpuBoundKernel
from autosparse.backends.defaults import with_defaults
from autosparse.knobs import Config
from autosparse.torch import timing
from autosparse.torch.layer_kernels import timing_products
from autosparse.torch.message_passing import history, node_tensor, products, rules

accelerate = partial(autosparse.torch.accelerate, measure=False)  # these models are too small to gain


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    """Small graphs take the path of large ones."""
    for name in ("_HUGE", "_LARGE", "_TINY"):
        monkeypatch.setattr(history, name, 0)
    monkeypatch.setattr(products, "_SMALL", 0)
    monkeypatch.setattr(node_tensor, "_LEAST_ELEMENTS", 0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def twins(make, *example, **options):
    models = []
    for _ in range(2):
        torch.manual_seed(1)
        models.append(make())
    return accelerate(models[0], example, **options), models[1]


def assert_alike(models, *inputs, **named):
    """In their outputs and all their gradients, under the same random draws."""
    results = []
    for model in models:
        torch.manual_seed(2)
        model.zero_grad()
        if (output := model(*inputs, **named)).requires_grad:
            (output**2).sum().backward()
        results.append((output, [p.grad for p in model.parameters()]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def mlp(masked):
    model = nn.Sequential(nn.Linear(40, 64), nn.ReLU(inplace=True), nn.Linear(64, 8))
    prune.l1_unstructured(model[0], "weight", 0.9)
    if not masked:
        prune.remove(model[0], "weight")
    return model


@pytest.mark.parametrize("masked", [False, True])
def test_pruned_layers_stay_right(masked):
    x = torch.randn(3, 7, 40)
    models = fast, original = twins(lambda: mlp(masked), x)
    assert [(layer.name, layer.replaced) for layer in fast.autosparse_report] == [("0", True), ("2", False)]
    assert "dense is faster" in str(fast.autosparse_report)
    torch.testing.assert_close(fast.state_dict(), original.state_dict())
    source = "0.weight_orig" if masked else "0.weight"
    other = mlp(masked).state_dict()
    for change in (
        lambda model: model.eval(),
        lambda model: model.get_parameter(source).data.neg_(),
        lambda model: model.get_parameter(source).data[0].fill_(3),
        lambda model: model.load_state_dict(other),
        lambda model: torch.optim.SGD(model.train().parameters(), 0.01).step(),
        lambda model: model.eval(),
    ):
        for model in models:
            change(model)
        for tokens in (x, x[0, 0], x[0, :0], x[:1]):
            assert_alike(models, tokens)
    torch.testing.assert_close(fast[0].weight, original[0].weight)


def test_pruning_goes_on_after_acceleration():
    x = torch.randn(5, 40)
    models = twins(lambda: mlp(True), x)
    for step in (prune.l1_unstructured, prune.remove, prune.l1_unstructured):
        for model in models:
            step(model[0], "weight", *[0.5] * (step is not prune.remove))
        assert_alike(models, x)
    assert list(models[0].state_dict()) == list(models[1].state_dict())


def test_frozen_weights_follow_the_edits_that_torch_counts():
    x = torch.randn(5, 40)
    models, other = twins(lambda: mlp(False).eval(), x, frozen=True), mlp(False).state_dict()
    for model in models:
        model(x)
        model.load_state_dict(other)
    with torch.inference_mode():
        assert_alike([*models], x)
    assert_alike([pickle.loads(pickle.dumps(models[0])), models[1]], x)
    assert_alike([torch.compile(models[0], fullgraph=True, backend="aot_eager"), models[1]], x)


CONVOLUTIONS = {
    "gcn": lambda: GCNConv(8, 5),
    "gcn improved": lambda: GCNConv(8, 5, improved=True),
    "gcn cached": lambda: GCNConv(8, 5, cached=True),
    "gcn without loops": lambda: GCNConv(8, 5, add_self_loops=False),
    "sage": lambda: SAGEConv(8, 5),
    "sage max": lambda: SAGEConv(8, 5, aggr="max"),
    "gin": lambda: GINConv(nn.Linear(8, 5), train_eps=True),
    "gat": lambda: GATConv(8, 3, heads=4, dropout=0.5),
    "gat mean": lambda: GATConv(8, 3, heads=3, concat=False, add_self_loops=False, negative_slope=0.5),
}


def graph(nodes, edges):
    """With self-loops, duplicates and nodes that nothing reaches."""
    return torch.randn(nodes, 8), torch.randint(0, nodes - 2, (2, edges))


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_graph_layers_stay_right(name, monkeypatch):
    monkeypatch.setattr(rules, "dropout_factors", lambda shape, p: torch.dropout(torch.ones(shape), p, True))
    x, edges = graph(12, 90)
    models = twins(CONVOLUTIONS[name], *graph(12, 40))
    assert models[0].autosparse_report[0].replaced
    assert list(models[0].state_dict()) == list(models[1].state_dict())
    x.requires_grad_()
    for edit in (lambda: None, lambda: edges[0].fill_(3), lambda: edges.numpy().fill(1)):
        edit()
        assert_alike(models, x, edges)
    gradients = [torch.autograd.grad(model.eval()(x, edges).square().sum(), x) for model in models]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    if "cached" not in name:
        assert_alike(models, *graph(30, 200))
        assert_alike([copy.deepcopy(models[0]), models[1]], *graph(5, 0))


def test_dropout_is_fair_and_follows_torchs_seed():
    def draw(seed):
        torch.manual_seed(seed)
        return rules.dropout_factors((50_000, 4), 0.6)

    assert (draw(0).unique().tolist(), draw(0).mean()) == ([0, 2.5], pytest.approx(1, abs=0.01))
    assert torch.equal(draw(0), draw(0))
    first = draw(0).flatten()
    series = torch.stack([first, draw(1).flatten(), *(first.roll(lag) for lag in (1, 2, 4, 8, 256, 65536))])
    assert (series.corrcoef() - torch.eye(len(series))).abs().max() < 0.01
    assert [rules.dropout_factors((999,), share).unique().tolist() for share in (0, 1)] == [[1], [0]]


def test_edge_weights_and_two_sided_graphs():
    x, edges = graph(12, 90)
    for weights in (torch.rand(90), torch.rand(90, requires_grad=True)):
        assert_alike(twins(CONVOLUTIONS["gcn improved"], x, edges), x, edges, edge_weight=weights)
    edges[1] %= 4
    for name in ("sage", "gat mean"):
        assert_alike(twins(CONVOLUTIONS[name], x, edges), (x, x[:4]), edges)


def hooked():
    layer = SAGEConv(8, 5)
    layer.register_message_forward_hook(lambda *args: None)
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [(hooked, "hooked"), (lambda: GCNConv(8, 6, decomposed_layers=2), "decomposed")],
)
def test_a_skipped_layer_says_why(make, reason):
    with pytest.warns(UserWarning, match=f"(?s)replaced no layer.*{reason}"):
        fast, original = twins(make, *graph(12, 90))
    assert reason in fast.autosparse_report[0].reason and type(fast) is type(original)


class Smoothing(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("adjacency", (torch.rand(12, 12) - 0.7).relu().to_sparse(layout=layout))

    def forward(self, x):
        return self.adjacency @ torch.sparse.mm(self.adjacency, self.linear(x))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_buffers(layout):
    x = torch.randn(12, 8)
    models = twins(lambda: Smoothing(layout), x)
    assert (
        "Backward" in type(models[0](x).grad_fn).__name__
        and "autosparse" in type(models[0](x).grad_fn).__name__
    )
    for change in (lambda model: None, lambda model: model.adjacency.values().mul_(2)):
        for model in models:
            change(model)
        assert_alike(models, x)
    with pytest.raises(RuntimeError):
        models[0](x[:3])
    assert torch.overrides._get_current_function_mode() is None


def test_one_budget_tunes_forward_and_backward(db):
    x, edges = graph(50, 400)
    state = torch.get_rng_state()
    model = CONVOLUTIONS["gcn"]()
    torch.set_rng_state(state)
    accelerate(model, (x, edges), budget=8)
    assert torch.equal(torch.get_rng_state(), state)
    assert (model.training, [p.grad for p in model.parameters()]) == (True, [None, None])
    assert sorted(row["op"] for row in logged(db, "workloads")) in (["gspmm"], ["spmm"], ["gspmm", "spmm"])


@pytest.mark.parametrize("tuning_wins", [False, True])
def test_a_tuned_kernel_stays_only_if_the_whole_step_is_faster(tuning_wins, monkeypatch):
    def tune_together(uses, budget):
        for use in uses:
            use.adopt(with_defaults(Config(format="sell"), use.workload))

    def prepare(bound, *args):
        call, format = original(bound, *args), bound.kernel.plan.config.format
        return SimpleNamespace(run=lambda *given: launched.append(format) or call.run(*given))

    def formats_in(call):
        launched.clear()
        call()
        return set(launched)

    def seconds(module, call, inputs=()):
        formats = formats_in(call)
        return 9 if not formats else 1 if (formats == {"sell"}) == tuning_wins else 2

    launched, original = [], CpuBoundKernel.prepare
    monkeypatch.setattr(CpuBoundKernel, "prepare", prepare)
    monkeypatch.setattr("autosparse.torch.example.tune_together", tune_together)
    monkeypatch.setattr(timing, "time_step", seconds)
    x, edges = graph(50, 400 + tuning_wins)
    model = autosparse.torch.accelerate(GCNConv(8, 5, bias=False).eval(), (x, edges), budget=1)
    assert formats_in(lambda: model(x, edges)) == {"sell" if tuning_wins else "csr"}


@pytest.mark.parametrize("name", ["mlp", "sage", "gcn", "gat mean", "buffer"])
def test_function_transforms_get_the_original_layers(name):
    if name == "buffer" and torch.__version__ < "2.9":
        pytest.skip("this torch has no transformed gradient of its own sparse product")
    x, edges = graph(12, 90)
    makers = CONVOLUTIONS | {"mlp": lambda: mlp(True), "buffer": lambda: Smoothing(torch.sparse_coo)}
    x, more = torch.randn(12, 40) if name == "mlp" else x, [edges] * (name in CONVOLUTIONS)
    models = twins(makers[name], x, *more)
    torch.testing.assert_close(*(torch.func.grad(lambda x, m=m: m(x, *more).sum())(x) for m in models))
    if name != "buffer":
        torch.testing.assert_close(*(torch.func.jvp(lambda x, m=m: m(x, *more), (x,), (x,)) for m in models))


def test_frozen_weights_follow_a_fused_optimizer():
    x = torch.randn(5, 40)
    models = twins(lambda: mlp(True), x, frozen=True)
    for _ in range(2):
        assert_alike(models, x)
        for model in models:
            torch.optim.SGD(model.parameters(), 0.01, fused=True).step()


@pytest.mark.parametrize("change", [nn.utils.parametrizations.weight_norm, nn.utils.spectral_norm])
def test_a_weight_can_be_reparametrized_later(change):
    x = torch.randn(5, 40)
    models = twins(lambda: mlp(False), x)
    for model in models:
        torch.manual_seed(3)
        change(model[0], dim=0 if change is nn.utils.spectral_norm else None)
    assert_alike(models, x)


class Restless(nn.Module):
    """It edits its input, counts its calls and draws numbers, even in eval mode."""

    def __init__(self):
        super().__init__()
        self.layers = mlp(True)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return self.layers(x.mul_(2)) + torch.randn(8) + self.calls.add_(1)


def test_the_check_leaves_no_trace_and_is_not_misled():
    x = torch.ones(5, 40)
    model = accelerate(Restless(), x)
    assert (model.autosparse_report[0].replaced, model.calls.item(), x.max().item()) == (True, 0, 1)


def test_a_transformer_layer_reaches_its_kernels():
    def make():
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
        prune.remove(prune.l1_unstructured(layer.linear1, "weight", 0.9), "weight")
        return layer

    x = torch.randn(2, 5, 32)
    models = twins(make, x)
    with torch.no_grad(), timing_products() as products:
        assert_alike(models, x)
    assert len(products) == 1


def test_checkpointing_around_a_sparse_product():
    class Checkpointed(Smoothing):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    x = torch.randn(12, 8)
    assert_alike(twins(lambda: Checkpointed(torch.sparse_coo), x), x)
