"""What the formats and knobs that move fewer bytes gain, each on a generated matrix of the kind it is for.

    python experiments/formats.py [--target x86-64-v3]

Each config is timed in turns with the best of those that it would replace.
"""

import argparse
from functools import partial

import numpy as np
import scipy.sparse as sp
from peers import placed
from targets import poisson

import autosparse as asp
from autosparse.hardware.devices import cpu_for
from autosparse.measure.timing import time_in_turns

SECONDS = 0.3  # for each config

rng = np.random.default_rng(0)


def with_values(S, dtype, draw=lambda n: rng.uniform(-1, 1, n)):
    S = sp.csr_array(S)
    return sp.csr_array((draw(S.nnz).astype(dtype), S.indices, S.indptr), shape=S.shape)


def communities(nodes=20_000, size=200, degree=50):
    """Return a shuffled graph in which a fifth of the edges leave their community."""
    row = np.repeat(np.arange(nodes), degree)
    col = row // size * size + rng.integers(size, size=len(row))
    col[::5] = rng.integers(nodes, size=len(row) // 5)
    name = rng.permutation(nodes)
    return sp.csr_array((np.ones(len(row)), (name[row], name[col])), shape=(nodes, nodes))


def blocks(format, side):
    return {"format": format, "block_rows": side, "block_cols": side}


def cases(lanes):
    """Yield a choice's name, its matrix's, the matrix, the width, its config, and its rivals' configs."""
    sell, dia = {"format": "sell", "index_bits": 16}, {"format": "dia", "slice_height": 8}
    window = {"format": "window", "slice_height": lanes, "window": lanes, "unroll": 2, "chunks": 1}
    for density in (0.3, 0.1):
        weights = with_values(sp.random_array((2048, 512), density=density, rng=rng), "float32")
        rivals = [sell, {"format": "bsr", "block_rows": 16, "block_cols": 8}]
        yield "`window`", f"Weights pruned to {1 - density:.0%}, float32", weights, None, window, rivals

    weights = with_values(sp.random_array((8192, 512), density=0.04, rng=rng), "float32")
    wide, rivals = window | {"window": 4 * lanes}, [sell, window | {"window": 2 * lanes}]
    if lanes == 16:
        yield "`window` of four vectors", "Weights pruned to 96%, float32", weights, None, wide, rivals

    fem = with_values(asp.load("gen:fem:side=28,block=5").to_scipy(), "float64")
    yield "5x5 `bsr`", "Finite elements", fem, None, blocks("bsr", 5), [{}, blocks("bsr", 4)]
    shifted = sp.block_diag([sp.eye_array(2), fem], format="csr")
    yield "5x5 `ubsr`", "The same at an offset of 2", shifted, None, blocks("ubsr", 5), [{}, blocks("bsr", 4)]
    half = {"format": "sbsr", "block_size": 5, "chunks": 1}
    yield "`sbsr`", "The same, symmetric", fem + fem.T, None, half, [blocks("bsr", 5)]

    stencil = poisson(128)
    plain = with_values(stencil, "float64")
    yield "`prefetch_matrix`", "A 3D stencil", plain, None, dia, [dia | {"prefetch_matrix": False}]
    yield "`stream`", "3D Poisson", stencil, None, dia, [dia | {"stream": False}]
    few, graph = rng.uniform(-1, 1, 9), communities()
    links = with_values(graph, "float64", np.ones)
    coded = {
        "scaled": ("PageRank's matrix", links @ sp.diags_array(1 / links.sum(axis=0).clip(1)), sell),
        "equal": ("A graph", links, sell),
        "int8": ("3D Poisson", stencil, dia),
        "table": ("A stencil of 9 values", with_values(stencil, "float64", partial(rng.choice, few)), dia),
        "int16": ("A stencil of counts", with_values(stencil, "float64", partial(rng.integers, 0, 999)), dia),
        "bfloat16": (
            "A stencil",
            with_values(stencil, "float64", lambda n: 2.0 ** rng.integers(-40, 40, n)),
            dia,
        ),
        "float32": ("A stencil", plain.astype("float32").astype("float64"), dia),
    }
    for coding, (name, S, config) in coded.items():
        yield (
            f"`coding = {coding}`",
            name,
            S,
            None,
            config | {"coding": coding},
            [config | {"coding": "plain"}],
        )

    ordered, rivals = {"order": "communities"}, [{}, {"order": "neighbours"}]
    yield (
        "`order = communities`",
        "That graph, SpMM at width 64",
        graph.astype("float32"),
        64,
        ordered,
        rivals,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu")
    target = parser.parse_args().target
    print("| Choice | Matrix | Entries | Gain |\n|---|---|---|---|")
    for choice, name, S, width, config, rivals in cases(cpu_for(target).vector_bits // 32):
        A, features = asp.SparseTensor(S), (width,) if width else ()
        X, Y = (placed(np.ones((side, *features), S.dtype), 0) for side in A.shape[::-1])
        compile = partial(asp.compile, "spmm" if width else "spmv", A, width=width, target=target)
        calls = [partial(compile(config=each), X, out=Y) for each in (config, *rivals)]
        seconds, *others = time_in_turns(calls, SECONDS * len(calls))
        print(f"| {choice} | {name} | {A.nnz / 1e6:.1f}M | {min(others) / seconds:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
