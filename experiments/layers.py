"""Graph layers with and without autosparse, forward and backward.

    python experiments/layers.py FOLDER [--graphs github ...] [--layers GATv2Conv ...] [--memory]

FOLDER has the benchmark's matrices. docs/models.md gives the method.
"""

import argparse
import copy
import ctypes
import multiprocessing
import os
import re
import statistics
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
from models import graph
from torch import nn
from torch_geometric import nn as gnn

from autosparse.torch import accelerate

WIDTH, RELATIONS, ROUNDS = 64, 4, 3


class GatedDifference(gnn.MessagePassing):
    """A layer that a user might write."""

    def __init__(self):
        super().__init__(aggr="mean")
        self.gate, self.value = nn.Linear(2 * WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return torch.sigmoid(self.gate(torch.cat([x_i, x_j], -1))) * self.value(x_j - x_i)


class LightGCN(nn.Module):
    def __init__(self, nodes):
        super().__init__()
        self.model = gnn.LightGCN(nodes, WIDTH, num_layers=3)

    def forward(self, x, edge_index):
        return self.model.get_embedding(edge_index)


def pna(degrees):
    scalers = ["identity", "amplification", "attenuation"]
    return gnn.PNAConv(WIDTH, WIDTH, ["mean", "min", "max", "std"], scalers, torch.bincount(degrees))


# Each function takes the nodes' degrees.
LAYERS = {
    "GATv2Conv": lambda degrees: gnn.GATv2Conv(WIDTH, WIDTH // 4, heads=4),
    "TransformerConv": lambda degrees: gnn.TransformerConv(WIDTH, WIDTH // 4, heads=4),
    "GINEConv": lambda degrees: gnn.GINEConv(gnn.MLP([WIDTH] * 3, norm=None)),
    "RGCNConv": lambda degrees: gnn.RGCNConv(WIDTH, WIDTH, RELATIONS),
    "APPNP": lambda degrees: gnn.APPNP(K=10, alpha=0.1),
    "SGConv": lambda degrees: gnn.SGConv(WIDTH, WIDTH, K=2),
    "ChebConv": lambda degrees: gnn.ChebConv(WIDTH, WIDTH, K=3),
    "GraphConv": lambda degrees: gnn.GraphConv(WIDTH, WIDTH),
    "LightGCN": lambda degrees: LightGCN(len(degrees)),
    "PNAConv": pna,
    "GatedDifference": lambda degrees: GatedDifference(),
    "GCNConv": lambda degrees: gnn.GCNConv(WIDTH, WIDTH),
    "SAGEConv": lambda degrees: gnn.SAGEConv(WIDTH, WIDTH),
}
GIVEN_CSR = ("GCNConv", "SAGEConv")  # autosparse gets the others' graphs as edge lists
NEED_EDGE_LISTS = ("RGCNConv", "ChebConv")  # PyG takes no torch CSR for these


def layer_and_inputs(args, graph_name, name):
    """Return a layer, and its inputs for each form of the graph that it takes."""
    torch.manual_seed(0)
    x, edges, adjacency, _ = graph(args, graph_name)
    x, count = x[:, :WIDTH].clone().requires_grad_(), edges.shape[1]
    more = []
    if name == "GINEConv":
        more = [torch.randn(count, WIDTH)]
    elif name == "RGCNConv":
        more = [torch.randint(RELATIONS, (count,))]
    forms = {"edge list": (x, edges, *more)}
    if name not in NEED_EDGE_LISTS:
        forms["CSR"] = x, adjacency, *more
    return LAYERS[name](torch.bincount(edges[1], minlength=len(x))), forms


def step(layer, inputs):
    """Return the seconds of a forward and a backward pass."""
    layer.zero_grad()
    inputs[0].grad = None
    start = time.perf_counter()
    output = layer(*inputs)
    output.backward(torch.ones_like(output))
    return time.perf_counter() - start


def speed(args, graph_name, name):
    """Print a row of the table, and return the speed over the fastest peer."""
    layer, forms = layer_and_inputs(args, graph_name, name)
    inputs = forms["CSR" if name in GIVEN_CSR else "edge list"]
    torch.compiler.reset()
    calls = {"autosparse": partial(step, accelerate(copy.deepcopy(layer), inputs, measure=False), inputs)}
    for mode, peer in (("eager", layer), ("inductor", torch.compile(layer))):
        calls |= {f"{mode} on {form}": partial(step, peer, given) for form, given in forms.items()}
    for peer, call in list(calls.items()):  # this warms them up
        try:
            call()
        except Exception as error:
            if peer == "autosparse":
                raise
            print(f"{name}: {peer} fails with {type(error).__name__}")
            del calls[peer]
    times = {peer: [] for peer in calls}
    for _ in range(args.rounds):
        for peer, call in calls.items():
            times[peer].append(call())
        best = min(min(seconds) for peer, seconds in times.items() if peer != "autosparse")
        calls = {
            peer: call for peer, call in calls.items() if peer == "autosparse" or min(times[peer]) < 2 * best
        }
    medians = {peer: statistics.median(seconds) for peer, seconds in times.items()}
    own, fastest = medians.pop("autosparse"), min(medians, key=medians.get)
    ratio = medians[fastest] / own
    print(f"| {name} | {graph_name} | {own * 1e3:.0f} ms | {ratio:.2f}x {fastest} |", flush=True)
    return ratio


def resident_megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_megabytes(args, graph_name, name, accelerated):
    """Return the peak of two steps over what a new process holds once it has the layer and its inputs."""
    warnings.simplefilter("ignore")
    layer, forms = layer_and_inputs(args, graph_name, name)
    return_free_memory = partial(ctypes.CDLL(None).malloc_trim, 0)
    return_free_memory()
    before = resident_megabytes("VmRSS")
    if accelerated:
        accelerate(layer, forms["edge list"], measure=False)
    return_free_memory()
    Path("/proc/self/clear_refs").write_text("5")  # this resets the peak
    for _ in range(2):
        step(layer, forms["edge list"])
    return resident_megabytes("VmHWM") - before


def memory(args, graph_name, name):
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        own, peer = (pool.apply(peak_megabytes, (args, graph_name, name, flag)) for flag in (True, False))
    print(f"| {name} | {graph_name} | {own:.0f} MB | {own / peer:.2f} of PyG's {peer:.0f} MB |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--graphs", nargs="*", default=["github", "blogcatalog"])
    parser.add_argument("--layers", nargs="*", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--memory", action="store_true", help="measure peak memory instead of time")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    cases = [(graph_name, name) for name in args.layers for graph_name in args.graphs]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["AUTOSPARSE_DB"] = f"{scratch}/results.db"
        if args.memory:
            for case in cases:
                memory(args, *case)
            return
        ratios = {case: speed(args, *case) for case in cases}
    if counted := [ratio for (_, name), ratio in ratios.items() if name not in GIVEN_CSR]:
        print(f"Geometric mean on edge lists: {statistics.geometric_mean(counted):.2f}x")


if __name__ == "__main__":
    main()
