"""The steps that follow an aggregation, which it waits for, against a copy that PyG runs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_accelerate import seeded  # noqa: F401
from test_convolutions import NODES, assert_same_step, inputs_named
from test_message_passing import Doubling, Reversal, both
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as gnn
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from autosparse import InputError
from autosparse.dispatch import usage
from autosparse.torch.message_passing import history, passes, unsorted


class Then(gnn.MessagePassing):
    def __init__(self, function, aggr="mean"):
        super().__init__(aggr=aggr)
        self.function, self.bias, self.narrow = function, nn.Parameter(torch.randn(8)), nn.Linear(8, 2)

    def forward(self, x, edge_index):
        x = x.clone()
        return self.function(self, lambda: self.propagate(edge_index, x=x), x)


def in_place(self, aggregate, x):
    total = aggregate()
    total += self.bias
    return F.relu(total.add_(x), inplace=True)


def used_twice(self, aggregate, x):
    total = aggregate()
    biased, narrow = total + self.bias, self.narrow(total).detach()
    return (biased.relu() * total).sum(1, keepdim=True) + narrow


def edited_later(self, aggregate, x):
    total = aggregate()
    biased = total + self.bias
    return total.mul_(3) + biased


def edits_its_source(self, aggregate, x):
    total = aggregate()
    x.mul_(2)
    return total + x


def edits_its_addend(self, aggregate, x):
    addend = 2 * x
    total = aggregate() + addend
    return addend.add_(1) * total


def without_gradient(self, aggregate, x):
    total = aggregate()
    with torch.no_grad():
        gate = total + self.bias
    return gate * total


def kept(self, aggregate, x):
    self.kept = aggregate() + self.bias
    return self.kept.relu()


STEPS = {
    "bias and relu": lambda self, aggregate, x: (x + aggregate() + self.bias).relu(),
    "linear": lambda self, aggregate, x: torch.relu(self.narrow(aggregate()) + x[:, :2]),
    "matmul": lambda self, aggregate, x: aggregate() @ self.narrow.weight.T,
    "widening": lambda self, aggregate, x: aggregate() @ self.narrow.weight.T.repeat(1, 6),
    "two of them": lambda self, aggregate, x: aggregate() + aggregate(),
    "others": lambda self, aggregate, x: torch.add(x, aggregate(), alpha=2) + (1 + aggregate() + x[:, :1]),
    "function": lambda self, aggregate, x: Reversal.apply(aggregate()) + Doubling.apply(aggregate()),
    "checkpoint": lambda self, aggregate, x: checkpoint(self.narrow, aggregate(), use_reentrant=False),
    **{f.__name__: f for f in (in_place, used_twice, edited_later, without_gradient, kept)},
    **{f.__name__: f for f in (edits_its_source, edits_its_addend)},
}


@pytest.fixture(params=["sorted", "unsorted", "sorted, few targets", "unsorted, few targets"])
def inputs(request, monkeypatch):
    x, edges = inputs_named("x edges")
    if "unsorted" in request.param:
        monkeypatch.setattr(history, "_TINY", 1000)
    if "few" in request.param:
        edges[1] %= 4
    return x, edges


@pytest.mark.parametrize("name", STEPS)
def test_the_steps_after_an_aggregation(name, inputs):
    fast, original = both(Then(STEPS[name]), *inputs)
    assert fast.autosparse_report[0].replaced and not fast.autosparse_report[0].remark
    assert_same_step(fast, original, *inputs)
    assert type(fast(*inputs)) is type(getattr(fast, "kept", inputs[0])) is torch.Tensor


@pytest.mark.parametrize(("name", "width"), [("bias and relu", 8), ("in_place", 8), ("linear", 2)])
def test_they_run_in_its_kernel_and_a_narrowing_map_comes_first(name, width):
    inputs = inputs_named("x edges")
    fast, _ = both(Then(STEPS[name]), *inputs)
    with usage.recording() as uses:
        fast(*inputs)
    [workload] = [use.workload for use in uses]
    assert workload.signature.width == width and repr(workload.op.formula.finish).startswith(
        "maximum(0, add("
    )


@pytest.mark.parametrize("name", ["bias and relu", "linear"])
def test_a_second_derivative(name, inputs):
    results = []
    for layer in both(Then(STEPS[name]), *inputs):
        [first] = torch.autograd.grad(layer(*inputs).square().sum(), inputs[0], create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), inputs[0]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_node_that_no_edge_reads_reaches_no_gradient(inputs):
    pair = both(Then(STEPS["matmul"]), *inputs)
    inputs[0].data[NODES - 1] = torch.nan
    assert_same_step(*pair, *inputs)


def test_a_hook_gets_ordinary_tensors():
    inputs, seen = inputs_named("x edges"), []
    fast, _ = both(gnn.SAGEConv(8, 2), *inputs)
    fast.lin_l.register_forward_hook(lambda module, args, result: seen.extend([*args, result]))
    fast(*inputs)
    assert list(map(type, seen)) == [torch.Tensor] * 2


def test_a_layer_that_edits_its_input_is_never_run_twice():
    class Editing(Then):
        def forward(self, x, edge_index):
            total = self.propagate(edge_index, x=x)
            return total + (x.mul_(2) if self.training else x)

    x, edges = inputs_named("x edges")
    fast, original = both(Editing(None), x, edges)
    with torch.inference_mode():
        torch.testing.assert_close(fast(x.clone(), edges), original(x.clone(), edges))
    with pytest.raises(InputError, match="edited its input"):
        fast(x.clone(), edges)


def test_a_gradient_that_goes_past_the_tracing_is_not_dropped():
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hard, soft):
            return hard.clone()

        @staticmethod
        def backward(ctx, gradient):
            return None, gradient

    inputs = inputs_named("x edges")
    fast, _ = both(Then(lambda self, aggregate, x: StraightThrough.apply(x.round(), aggregate())), *inputs)
    with pytest.raises(InputError, match="does not read it"):
        fast(*inputs).sum().backward()


@given(st.integers(1, 30), st.integers(0, 90), st.integers(1, 40), st.booleans(), st.integers(0, 99))
def test_the_passes_over_an_edge_list(nodes, count, width, is_reversed, seed):
    random = torch.Generator().manual_seed(seed)
    listed, x = (
        torch.randint(nodes, (2, count), generator=random),
        torch.randn(nodes, width, generator=random),
    )
    flow = "target_to_source" if is_reversed else "source_to_target"
    edges, weights = expected = gcn_norm(listed, None, nodes, flow=flow, dtype=x.dtype)
    torch.testing.assert_close(unsorted.gcn_normalized(listed, nodes, flow, x.dtype), expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "_WORK_PER_THREAD", 100)
        product = unsorted.multiplied(x, weights, *edges, nodes)
    torch.testing.assert_close(
        product, torch.zeros_like(x).index_add(0, edges[0], weights[:, None] * x[edges[1]])
    )
