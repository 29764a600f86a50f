"""What a call costs beyond its kernel: in Python, on a new graph, and beside torch or threaded NumPy."""

import statistics
import time
import timeit
from functools import partial

import numpy as np
import torch

import autosparse as asp

CASES = [
    ("gen:rmat:scale=11", 16),
    ("gen:rmat:scale=13", 32),
    ("gen:rmat:scale=14", 64),
    ("gen:fem", 128),
    ("gen:fem", None),
]
ROUNDS = 25


def seconds(*calls):
    """Of making these calls one after another, again and again."""
    for duration in (0.01, 0.02):
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < duration:
            for call in calls:
                call()
            count += 1
    return elapsed / count


def median_of(measure):
    return f"{statistics.median(measure() for _ in range(ROUNDS)):.2f}"


def alternating(kernel, other):
    return median_of(lambda: seconds(kernel, other) / (seconds(kernel) + seconds(other)))


def against(ours, theirs, other):
    return median_of(lambda: seconds(theirs, other) / seconds(ours, other))


def python_overhead():
    A = asp.load("gen:stencil:side=2")
    x = np.ones(4, np.float32)
    names = {
        "A": A,
        "k": asp.compile("spmv", A),
        "x": x,
        "y": x.copy(),
        "tx": torch.ones(4),
        "ty": torch.ones(4),
    }
    print("| Whole call on a 4x4 matrix | Microseconds |\n|---|---|")
    for call in ("k(x)", "k(x, out=y)", "A @ x", "k(tx)", "k(tx, out=ty)"):
        total = min(timeit.repeat(call, globals=names, number=1000, repeat=1000))
        print(f"| `{call}` | {total * 1000:.1f} |")


def new_graphs():
    """From `from_coo` to the first product, less the time of a second one."""
    print()
    for between, megabytes in (("one after another", 0), ("with the L2 cache flushed between them", 4)):
        rng, times, other = np.random.default_rng(0), [], np.zeros(megabytes << 20, np.uint8)
        features = rng.random((6000, 32), np.float32)
        for nodes in rng.integers(2000, 6000, 1000).tolist():
            coords, values = rng.integers(0, nodes, (2, 16_000)), rng.random(16_000, np.float32)
            other += 1
            start = time.perf_counter()
            A = asp.SparseTensor.from_coo(coords, values, shape=(nodes, nodes))
            A @ features[:nodes]
            ready = time.perf_counter()
            A @ features[:nodes]
            times.append(ready - start - (time.perf_counter() - ready))
        print(f"New graphs of 16,000 entries, {between}: {statistics.median(times) * 1e3:.2f} ms.")


def neighbours():
    print("\n| Matrix, width | With torch mm | With torch clamp | Beside dot | Beside matmul |")
    print("|---" * 5 + "|")
    vector, square, weights, product = (
        np.ones(50_000),
        np.ones((200, 200)),
        torch.ones(256, 256),
        torch.ones(256, 256),
    )
    for name, width in CASES:
        A = asp.load(name)
        kernel = asp.compile("spmm" if width else "spmv", A, width=width)
        X, Y = (torch.rand(side, *[width] * bool(width)) for side in A.shape[::-1])
        operators = (
            partial(torch.mm, weights, weights, out=product),
            partial(torch.clamp_min, weights, 0, out=product),
        )
        cells = [alternating(partial(kernel, X, out=Y), operator) for operator in operators]
        plain = np.array(X.numpy())
        ours, scipy = partial(kernel, plain), partial(A.to_scipy().__matmul__, plain)
        cells += [against(ours, scipy, partial(np.matmul, array, array)) for array in (vector, square)]
        print(f"| `{name}`, {width or 'SpMV'} |", " | ".join(cells), "|", flush=True)
        time.sleep(0.5)  # until OpenBLAS's threads stop spinning


if __name__ == "__main__":
    python_overhead()
    new_graphs()
    neighbours()
