"""The time and memory that packing takes: python experiments/packing.py

Time is that of the layout and of the values together, as a multiple of one product in the same config and in
the default one, once the matrix's features are known. Memory is the peak, packed arrays included, over
the size of the CSR arrays.
"""

import time
import tracemalloc
from functools import partial

import numpy as np
from formats import with_values
from peers import placed
from targets import poisson

import autosparse as asp
from autosparse.measure.timing import time_in_turns


def cases():
    """Yield a matrix's name, the matrix, the width and a config."""
    graph = with_values(asp.load("gen:rmat:scale=17,degree=32").to_scipy(), "float32")
    fem = with_values(asp.load("gen:fem:side=30,block=3").to_scipy(), "float64")
    weights = with_values(asp.load("gen:pruned:rows=4096,cols=2048,sparsity=0.8").to_scipy(), "float32")
    blocks = {"block_rows": 3, "block_cols": 3}
    yield "A graph", graph, None, {"format": "sell"}
    yield "A graph", graph, 64, {"format": "sell", "slice_height": 3, "panel_kib": 1024, "index_bits": 16}
    yield "Finite elements", fem, None, {"format": "bsr", **blocks}
    yield "Finite elements", fem, 32, {"format": "bsr", "block_rows": 3}
    yield "The same, symmetric", fem + fem.T, None, {"format": "sbsr", "chunks": 1}
    yield "A 3D stencil", with_values(poisson(100), "float64"), None, {"format": "dia"}
    yield "3D Poisson, coded", poisson(100), None, {"format": "dia"}
    yield "Pruned weights", weights, None, {"format": "window", "slice_height": 16, "window": 16}
    yield "Pruned weights", weights, 128, {"format": "grouped", "panel_kib": 36, "index_bits": 16}


def main():
    print("| Matrix | Entries | Call | Format | ns for each entry | Products | Default products | Memory |")
    print("|---" * 8 + "|")
    for name, S, width, config in cases():
        A = asp.SparseTensor(S)
        compile = partial(asp.compile, "spmm" if width else "spmv", A, width=width)
        kernels, seconds = [compile(config="default"), compile(config=config)], []
        for _ in range(3):
            start = time.perf_counter()
            compile(config=config)
            seconds.append(time.perf_counter() - start)
        tracemalloc.start()
        compile(config=config)
        peak = tracemalloc.get_traced_memory()[1] / (S.data.nbytes + 4 * (S.nnz + S.shape[0]))
        tracemalloc.stop()
        X, Y = (placed(np.ones((side, *[width] * bool(width)), S.dtype), 0) for side in A.shape[::-1])
        default, own = time_in_turns([partial(kernel, X, out=Y) for kernel in kernels], 0.1)
        call, packing = f"SpMM {width}" if width else "SpMV", min(seconds)
        cells = f"{packing / A.nnz * 1e9:.1f} | {packing / own:.0f} | {packing / default:.0f} | {peak:.1f}"
        print(f"| {name} | {A.nnz / 1e6:.1f}M | {call} | `{config['format']}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
