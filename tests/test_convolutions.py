"""Every convolution of PyG's, accelerated, against a copy of the original."""

import copy
import warnings

import pytest
import torch
from test_accelerate import accelerate, seeded  # noqa: F401
from torch import nn
from torch_geometric.nn import conv

from autosparse.torch.nested_objects import tensors_in

NODES, EDGES, WIDTH = 14, 60, 8
METADATA = ["a", "b"], [("a", "to", "b"), ("b", "to", "a")]
NEED_OTHER_PACKAGES = {
    *("CuGraphGATConv", "CuGraphRGCNConv", "CuGraphSAGEConv", "FusedGATConv"),
    *("DynamicEdgeConv", "GravNetConv", "PANConv", "SplineConv", "XConv"),
}


def mlp(inputs, outputs=WIDTH):
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs))


# Each layer's arguments, and the names of its inputs. Any other takes (8, 8) and "x edges".
LAYERS = {
    "AGNNConv": (lambda: (), "x edges"),
    "APPNP": (lambda: (2, 0.1), "x edges"),
    "AntiSymmetricConv": (lambda: (8,), "x edges"),
    "CGConv": (lambda: (8, 8), "x edges attributes"),
    "ChebConv": (lambda: (8, 8, 3), "x edges"),
    "DNAConv": (lambda: (8, 2), "layers edges"),
    "DirGNNConv": (lambda: (conv.SAGEConv(8, 8),), "x edges"),
    "EdgeConv": (lambda: (mlp(16),), "x edges"),
    "FAConv": (lambda: (8,), "x x edges"),
    "FastRGCNConv": (lambda: (8, 8, 2), "x edges types"),
    "FeaStConv": (lambda: (8, 8, 2), "x edges"),
    "GATConv": (lambda: (8, 4, 2), "x edges"),
    "GATv2Conv": (lambda: (8, 4, 2), "x edges"),
    "GCN2Conv": (lambda: (8, 0.1), "x x edges"),
    "GINConv": (lambda: (mlp(8),), "x edges"),
    "GINEConv": (lambda: (mlp(8),), "x edges attributes"),
    "GMMConv": (lambda: (8, 8, 8, 2), "x edges attributes"),
    "GPSConv": (lambda: (8, conv.SAGEConv(8, 8)), "x edges"),
    "GatedGraphConv": (lambda: (8, 2), "x edges"),
    "HANConv": (lambda: (8, 8, METADATA, 2), "x_dict edges_dict"),
    "HEATConv": (lambda: (8, 4, 2, 2, 4, 8, 4, 2), "x edges node_types types attributes"),
    "HGTConv": (lambda: (8, 8, METADATA, 2), "x_dict edges_dict"),
    "HeteroConv": (lambda: ({kind: conv.SAGEConv(8, 8) for kind in METADATA[1]},), "x_dict edges_dict"),
    "LGConv": (lambda: (), "x edges"),
    "MeshCNNConv": (lambda: (8, 8), "x mesh"),
    "NNConv": (lambda: (8, 8, mlp(8, 64)), "x edges attributes"),
    "PDNConv": (lambda: (8, 8, 8, 4), "x edges attributes"),
    "PNAConv": (
        lambda: (8, 8, ["mean", "max", "std"], ["identity", "attenuation"], torch.arange(5), None, 2),
        "x edges",
    ),
    "PPFConv": (lambda: (mlp(12),), "x positions positions edges"),
    "PointGNNConv": (lambda: (mlp(8, 3), mlp(11), mlp(8)), "x positions edges"),
    "PointNetConv": (lambda: (mlp(11),), "x positions edges"),
    "PointTransformerConv": (lambda: (8, 8), "x positions edges"),
    "RGATConv": (lambda: (8, 8, 2), "x edges types"),
    "RGCNConv": (lambda: (8, 8, 2), "x edges types"),
    "SSGConv": (lambda: (8, 8, 0.1, 2), "x edges"),
    "SignedConv": (lambda: (8, 8, True), "x edges edges"),
    "SimpleConv": (lambda: (), "x edges"),
    "SuperGATConv": (lambda: (8, 4, 2), "x edges"),
    "TransformerConv": (lambda: (8, 4, 2), "x edges"),
    "WLConv": (lambda: (), "node_types edges"),
    "WLConvContinuous": (lambda: (), "x edges"),
}

# Any other layer is fused in full. docs/models.md has the same lists.
PARTLY_FUSED = {
    *("CGConv", "EdgeConv", "FeaStConv", "GMMConv", "HANConv", "HGTConv"),
    *("PPFConv", "PointGNNConv", "PointNetConv", "RGATConv"),
}
NOT_REPLACED = {"ARMAConv", "DNAConv", "FastRGCNConv", "GENConv", "MeshCNNConv", "NNConv", "WLConv"}


def inputs_named(names):
    """The graph has self-loops, duplicates, and nodes that no edge touches."""
    edges = torch.randint(NODES - 2, (2, EDGES))
    x, other = (torch.randn(NODES, WIDTH, requires_grad=True) for _ in range(2))
    inputs = {
        "x": x,
        "edges": edges,
        "attributes": torch.rand(EDGES, WIDTH, requires_grad=True),
        "types": torch.randint(2, (EDGES,)),
        "node_types": torch.randint(2, (NODES,)),
        "positions": torch.randn(NODES, 3),
        "layers": torch.randn(NODES, 3, WIDTH, requires_grad=True),
        "mesh": torch.stack([torch.randint(NODES, (4 * NODES,)), torch.arange(NODES).repeat_interleave(4)]),
        "x_dict": {"a": x, "b": other[:-1].detach().requires_grad_()},
        "edges_dict": dict(zip(METADATA[1], (edges, edges.flip(0)[:, :40]), strict=True)),
    }
    return tuple(inputs[name] for name in names.split())


def step(layer, *inputs, **named):
    """Return a layer's outputs, and the gradients of its inputs and parameters."""
    torch.manual_seed(2)
    outputs = tensors_in(layer(*inputs, **named))
    leaves = [t for t in (*tensors_in((inputs, named)), *layer.parameters()) if t.requires_grad]
    loss = sum((output * torch.randn(output.shape)).sum() for output in outputs)
    return outputs, torch.autograd.grad(loss, leaves, allow_unused=True) if leaves else ()


def assert_same_step(fast, original, *inputs, **named):
    ours, theirs = (step(layer, *inputs, **named) for layer in (fast, original))
    torch.testing.assert_close(ours, theirs, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("name", sorted(set(conv.classes) - NEED_OTHER_PACKAGES - {"MessagePassing"}))
def test_outputs_and_gradients_match(name):
    arguments, names = LAYERS.get(name, (lambda: (8, 8), "x edges"))
    original, inputs = getattr(conv, name)(*arguments()), inputs_named(names)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "autosparse replaced no layer")
        fast = accelerate(copy.deepcopy(original), inputs)
    if name == "SuperGATConv":  # in training it samples edges with Python's own generator
        fast.eval(), original.eval()
    assert_same_step(fast, original, *inputs)
    report = fast.autosparse_report
    assert any(layer.replaced for layer in report) == (name not in NOT_REPLACED), str(report)
    assert any(layer.remark for layer in report) == (name in PARTLY_FUSED), str(report)
