"""Whole models with and without autosparse.

    python experiments/models.py FOLDER [--cora FILE] [--jobs gcn gat ...]

FOLDER has the benchmark's matrices. docs/performance.md gives the method.
"""

import argparse
import copy
import os
import statistics
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.linalg import LinearOperator, cg
from torch import nn
from torch.nn.utils import prune
from torch_geometric.nn import MLP, GATConv, GCNConv, GINConv, SAGEConv

import autosparse as asp
from autosparse.torch import accelerate


def race(title, ours, rounds=7, pause=0.0, **peers):
    """Medians of alternating rounds. The first round only warms up."""
    calls = {"autosparse": ours, **peers}
    times = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            time.sleep(pause)  # until the last one's threads stop spinning
            count, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < 0.1:
                call()
                count += 1
            times[name].append(elapsed / count)
    own, *others = (statistics.median(seconds[1:]) for seconds in times.values())
    ratios = (
        f"{seconds / own:.2f}x {name.replace('_', ' ')}" for name, seconds in zip(peers, others, strict=True)
    )
    print(f"| {title} | {own * 1e3:.1f} ms |", ", ".join(ratios), "|", flush=True)


class Network(nn.Module):
    def __init__(self, first, second, dropout=0.0):
        super().__init__()
        self.first, self.second, self.dropout = first, second, nn.Dropout(dropout)

    def forward(self, x, edges):
        return self.second(self.dropout(self.first(x, edges).relu()), edges)


def trainer(model, labels, chosen=slice(None), **options):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, **options)

    def epoch(*inputs):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(*inputs)[chosen], labels[chosen]).backward()
        optimizer.step()

    return epoch


def graph(args, name):
    A = sp.csr_array(asp.load(next(args.folder.rglob(f"{name}.*"))).to_scipy(), dtype="float32")
    A.data[:] = 1
    edges = torch.tensor(np.array(A.tocoo().coords)).long()
    adjacency = torch.sparse_coo_tensor(edges.flip(0), torch.ones(A.nnz), A.shape).to_sparse_csr()
    return torch.randn(A.shape[0], 128), edges, adjacency, torch.randint(16, A.shape[:1])


def gcn(args):
    for name in ("github", "blogcatalog"):
        x, edges, adjacency, labels = graph(args, name)
        fast, original = (
            Network(GCNConv(128, 128, cached=c), GCNConv(128, 16, cached=c)) for c in (False, True)
        )
        accelerate(fast, (x, edges), budget=args.budget)
        ours, theirs = (
            partial(trainer(fast, labels), x, edges),
            partial(trainer(original, labels), x, adjacency),
        )
        torch.compiler.reset()
        compiled = partial(trainer(torch.compile(fast), labels), x, edges)
        race(f"GCN epoch, {name}", ours, PyG_on_cached_CSR=theirs, itself_under_torch_compile=compiled)


def gat(args):
    for name in ("github", "blogcatalog"):
        x, edges, adjacency, labels = graph(args, name)
        original = Network(GATConv(128, 8, heads=8, dropout=0.6), GATConv(64, 16, dropout=0.6))
        fast, theirs = (
            accelerate(copy.deepcopy(original), (x, edges), budget=args.budget),
            trainer(original, labels),
        )
        peers = {"PyG_on_edge_index": partial(theirs, x, edges), "PyG_on_CSR": partial(theirs, x, adjacency)}
        race(f"GAT epoch, {name}", partial(trainer(fast, labels), x, edges), rounds=3, **peers)


def sage(args):
    x, _, adjacency, labels = graph(args, "github")
    A, rng = (
        sp.csr_array((adjacency.values(), adjacency.col_indices(), adjacency.crow_indices())),
        np.random.default_rng(0),
    )

    def batch():
        """512 seeds, with 10 neighbours and then 5 of each."""
        frontier, edges = rng.choice(len(x), 512, replace=False), []
        for fanout in (10, 5):
            targets = np.repeat(frontier, fanout)
            sources = A.indices[A.indptr[targets] + rng.integers(np.diff(A.indptr)[targets])]
            edges.append(np.unique([sources, targets], axis=1))
            frontier = np.unique(sources)
        nodes, local = np.unique(np.hstack(edges), return_inverse=True)
        return x[nodes], torch.tensor(local.reshape(2, -1))

    batches = [batch() for _ in range(30)]
    original = Network(SAGEConv(128, 128), SAGEConv(128, 16))
    race_on_batches("SAGE, 30 new mini-batches", original, batches, labels, slice(512))


def small_graphs(args):
    def batch():
        """64 graphs of 10 to 40 nodes, each an undirected tree, as molecules nearly are."""
        sizes = torch.randint(10, 41, (64,))
        firsts = (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
        nodes = torch.arange(len(firsts))
        parents = firsts + (torch.rand(len(nodes)) * (nodes - firsts)).long()
        edges = torch.stack([nodes, parents])[:, nodes != firsts]
        return torch.randn(len(nodes), 64), torch.cat([edges, edges.flip(0)], 1)

    batches, labels = [batch() for _ in range(30)], torch.randint(16, (64,))
    networks = {
        "GIN": Network(GINConv(MLP([64, 64, 64])), GINConv(MLP([64, 64, 16]))),
        "GCN": Network(GCNConv(64, 64), GCNConv(64, 16)),
    }
    for name, original in networks.items():
        race_on_batches(f"{name}, 30 new batches of 64 small graphs", original, batches, labels, slice(64))


def race_on_batches(title, original, batches, labels, chosen):
    """Each graph's edges are rotated at every use, so that it is never seen twice."""
    rng = np.random.default_rng(0)
    fast = accelerate(copy.deepcopy(original), batches[0])
    print(fast.autosparse_report)
    floor = copy.deepcopy(original)
    for layer in (floor.first, floor.second):
        layer.propagate = lambda edges, x, **others: x[0] if isinstance(x, tuple) else x
    ours, theirs, dense = (
        lambda step=step: [step(x, edges.roll(rng.integers(9999), 1)) for x, edges in batches]
        for step in (trainer(model, labels, chosen) for model in (fast, original, floor))
    )
    race(title, ours, rounds=9, PyG=theirs, PyG_without_propagate=dense)


def pruned(model):
    for layer in (module for module in model.modules() if isinstance(module, nn.Linear)):
        prune.remove(prune.l1_unstructured(layer, "weight", 0.9), "weight")
    return model.eval()


@torch.no_grad()
def mlp(args):
    import tvm

    from autosparse.relax import Sparsify, from_torch

    model = pruned(nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(1024, 1024), nn.ReLU()))))
    x = torch.randn(128, 1024)
    module = from_torch(torch.export.export(model, (x,)))
    host = {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()}
    ours, dense = (
        partial(
            tvm.relax.VirtualMachine(tvm.compile(m, tvm.target.Target(host)), tvm.cpu())["main"],
            tvm.runtime.tensor(x.numpy()),
        )
        for m in (Sparsify(budget=args.budget)(module), module)
    )
    np.testing.assert_allclose(ours().numpy(), model(x), atol=1e-4)
    race("MLP through Relax", ours, rounds=3, pause=0.05, dense_Relax=dense, dense_torch=partial(model, x))


def jacobi(args):
    A = asp.load(next(args.folder.rglob("bcsstk16.*"))).astype("float64").to_scipy()
    inverse, b = 1 / A.diagonal(), np.random.default_rng(0).random(A.shape[0])
    solve = partial(cg, b=b, rtol=1e-10, M=LinearOperator(A.shape, lambda r: inverse * r, dtype="float64"))
    operator = asp.aslinearoperator(A, budget=args.budget)
    np.testing.assert_allclose(A @ solve(operator)[0], b, atol=1e-6)
    race("Jacobi CG, bcsstk16", partial(solve, operator), SciPy=partial(solve, A))


def cora(args):
    data = np.load(args.cora)
    A = sp.csr_array((data["adj_data"], data["adj_indices"], data["adj_indptr"]), shape=data["adj_shape"])
    edges, labels = (
        torch.tensor(np.array((A + A.T).tocoo().coords)).long(),
        torch.tensor(data["labels"]).long(),
    )
    x = nn.functional.normalize(torch.tensor(data["features"]).float(), p=1)
    for name, change in (("PyG", lambda model, example: model), ("autosparse", accelerate)):
        scores = []
        for seed in range(3):
            torch.manual_seed(seed)
            model = change(Network(GCNConv(x.shape[1], 16), GCNConv(16, 7), 0.5), (x, edges))
            epoch = trainer(model, labels, data["idx_train"], weight_decay=5e-4)
            for _ in range(200):
                epoch(x, edges)
            scores.append(
                float((model.eval()(x, edges).argmax(1) == labels)[data["idx_test"]].float().mean())
            )
        print(f"Cora's test accuracy with {name}:", ", ".join(f"{score:.1%}" for score in scores))


JOBS = {job.__name__: job for job in (gcn, gat, sage, small_graphs, mlp, jacobi)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cora", type=Path, help="Cora's features, labels and split, as an .npz file")
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS))
    parser.add_argument(
        "--budget", type=lambda text: float(text) or None, default=10.0, help="seconds; 0 for none"
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["AUTOSPARSE_DB"] = f"{scratch}/results.db"
        for job in (*map(JOBS.get, args.jobs), *[cora] * bool(args.cora)):
            job(args)


if __name__ == "__main__":
    main()
