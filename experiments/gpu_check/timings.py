"""Time the host's share of a call on a GPU, and an epoch of a GCN and a GAT beside PyG.

On the tests' stand-in the graph is tiny, and the host's share is timed with kernels that do nothing.
"""

import copy
import os
import statistics
import time

import numpy as np
import torch
from torch_geometric.nn import GAT, GCN

import autosparse as asp
from autosparse.ops import OPERATORS
from autosparse.torch import accelerate
from autosparse.torch.ops import Matrix

ON_STAND_IN = "STAND_IN" in os.environ
DEVICE = "cpu" if ON_STAND_IN else "cuda"
NODES, EPOCHS, CALLS = (40, 1, 300) if ON_STAND_IN else (200_000, 10, 300)
DEGREE, FEATURES, CLASSES = 20, 128, 32  # the kernels depend on these, and not on the number of nodes


def wait():
    if not ON_STAND_IN:
        torch.cuda.synchronize()


def skewed_edges(nodes):
    uniform = np.random.RandomState(0).rand(2, nodes * DEGREE)
    return (nodes * uniform**2).astype(np.int64)


def microseconds_to_queue(call):
    """Return the median of short rounds, which never fill the GPU's queue."""
    rounds = []
    for _ in range(15):
        wait()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        rounds.append((time.perf_counter() - start) / CALLS)
    return 1e6 * statistics.median(rounds)


def time_calls():
    edges = skewed_edges(40)
    A = asp.SparseTensor.from_coo(edges, np.ones(edges.shape[1], np.float32), shape=(40, 40))
    X, out = torch.ones(2, 40, FEATURES, device=DEVICE)
    values, edge_index = torch.ones(A.nnz, device=DEVICE), torch.tensor(edges, device=DEVICE)
    learnt, spmm = X.clone().requires_grad_(), OPERATORS["spmm"].bind(1).json
    B, kernel = A.with_values(values), asp.compile("spmm", A, width=FEATURES, target="cuda")
    calls = {
        "kernel(X)": lambda: kernel(X),
        "kernel(X, out=Y)": lambda: kernel(X, out=out),
        "A @ X": lambda: A @ X,
        "A @ X, with values on the GPU": lambda: B @ X,
        "A.with_values(new) @ X": lambda: A.with_values(values) @ X,
        "A @ X, where X needs a gradient": lambda: B @ learnt,
        "the op on an edge_index": lambda: Matrix([edge_index], 40, 40).apply(spmm, values, X),
    }
    for name, call in calls.items():
        print(f"Host time of {name}: {microseconds_to_queue(call):.1f} us")


def time_epochs(name, model):
    """Time full-batch training steps of the accelerated model and the original, in alternating rounds."""
    x, edges = torch.randn(NODES, FEATURES, device=DEVICE), torch.tensor(skewed_edges(NODES), device=DEVICE)
    labels, original = torch.randint(CLASSES, (NODES,), device=DEVICE), model.to(DEVICE)
    fast = accelerate(copy.deepcopy(original), (x, edges), measure=False)
    assert all(layer.replaced for layer in fast.autosparse_report if "Conv" in layer.kind), (
        fast.autosparse_report
    )
    models = {"autosparse": fast, "PyG": original}
    optimizers = {key: torch.optim.SGD(model.parameters(), 0.01) for key, model in models.items()}
    times, losses = {key: [] for key in models}, {}
    for _ in range(2 if ON_STAND_IN else 4):
        for key, model in models.items():
            wait()
            start = time.perf_counter()
            for _ in range(EPOCHS):
                optimizers[key].zero_grad()
                losses[key] = torch.nn.functional.cross_entropy(model(x, edges), labels)
                losses[key].backward()
                optimizers[key].step()
            wait()
            times[key].append(1e3 * (time.perf_counter() - start) / EPOCHS)
    ours, theirs = (statistics.median(rounds[1:]) for rounds in times.values())
    speed = f"{ours:.1f} ms, {theirs / ours:.2f}x PyG's {theirs:.1f} ms"
    print(f"Epoch of a {name}, {edges.shape[1]:,} edges: {speed}")
    torch.testing.assert_close(*losses.values(), rtol=1e-3, atol=0)


def main():
    torch.manual_seed(0)
    if ON_STAND_IN:
        import stand_in.arrays

        stand_in.arrays.pose_torch(setattr)
    time_epochs("GCN", GCN(FEATURES, FEATURES, 2, CLASSES))
    time_epochs("GAT", GAT(FEATURES, FEATURES, 2, CLASSES, heads=4))
    if ON_STAND_IN:
        stand_in.Driver().skips_kernels = True
    time_calls()


if __name__ == "__main__":
    main()
