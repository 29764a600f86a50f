"""Measure this machine's ceilings, and place the benchmark's cases under them.

    python experiments/ceilings.py results.csv plot.png

A case can take no less than its arithmetic at the FMA peak, nor than reading or writing each of its
arrays once, at the bandwidth of the nearest level of memory that holds them all.
"""

import sys
from statistics import geometric_mean

import matplotlib.pyplot as plt
import numpy as np
from benchmark import CALLS
from summary import SPMM, over_peers, read

from autosparse.backends.codegen import compiler, ir
from autosparse.backends.codegen.compiler import IRBuilder, T
from autosparse.backends.cpu.modules import load_pool
from autosparse.hardware.devices import device_for
from autosparse.hardware.threads import allowed_threads
from autosparse.measure.timing import sample
from autosparse.runtime.arrays import aligned_empty
from autosparse.runtime.ffi import Module
from autosparse.runtime.pool import Code

CPU, THREADS = device_for("cpu"), allowed_threads()
LANES, CHAINS = CPU.vector_bits // 32, 12


def probe(*, loads):
    """Passes of independent multiply-adds over a thread's row of memory, with or without reading it."""
    with IRBuilder() as builder, T.prim_func():
        T.func_name("probe")
        _, thread, passes = (T.arg(name, T.int64()) for name in ("task", "thread", "passes"))
        memory = ir.Array.argument("memory", "float32", 2)
        row = memory.line(thread)
        factor = ir.let(row.load(0, LANES))
        sums = [ir.Register("float32", LANES, row.load(n * LANES, LANES)) for n in range(CHAINS)]
        for _ in ir.loop(passes):
            for at in ir.loop(memory.shape[1] // (CHAINS * LANES)):
                for n, total in enumerate(sums):
                    term = row.load((at * CHAINS + n) * LANES, LANES) if loads else factor
                    total.set(total.value + term * factor)
        for n, total in enumerate(sums):
            row.store(total.value, n * LANES, LANES)
    module = compiler.build({"probe": builder.get()}, compiler.llvm_target(CPU))
    return Code(load_pool(), Module.from_object_code(compiler.object_code(module))["probe"])


def elements_per_second(kernel, total_bytes):
    """The best of many tries, since a ceiling is what the machine can do when left alone."""
    length = int(total_bytes / 4 / THREADS) // (CHAINS * LANES) * CHAINS * LANES
    memory = aligned_empty((THREADS, length), np.dtype("float32"))
    memory[...] = 0
    passes = max(1, (64 << 20) // memory.nbytes)
    call = kernel.pool.bind(kernel.pool.runner(False), kernel.task, THREADS, THREADS, passes, memory)
    return passes * memory.size / min(sample(call) for _ in range(400))


def measure_ceilings():
    """The float32 FLOP/s, and (bytes held, bytes per second) for each level of memory."""
    reader = probe(loads=True)
    sizes = {
        "L1": CPU.l1 * 1024 * THREADS,
        "L2": CPU.l2 * 1024 * THREADS,
        "L3": CPU.l3 * 1024,
        "memory": np.inf,
    }
    used = {"L1": sizes["L1"] / 2, "L2": sizes["L2"] / 2, "L3": sizes["L3"] / 4, "memory": 8 * sizes["L3"]}
    levels = {name: (sizes[name], 4 * elements_per_second(reader, used[name])) for name in sizes}
    return 2 * elements_per_second(probe(loads=False), used["L1"]), levels


def shares(row, peak, levels):
    """The case's float32 FLOP/s, its share of the ceiling, and the bytes per second that entries ask of X."""
    width, dtype = CALLS[row["call"]]
    width, size = width or 1, np.dtype(dtype).itemsize
    rows, cols, nnz, seconds = int(row["rows"]), int(row["cols"]), int(row["nnz"]), float(row["tuned"])
    moved = nnz * (size + 2) + (rows + cols) * width * size
    bandwidth = next(speed for held, speed in levels.values() if moved <= held)
    least = max(2 * nnz * width / (peak * 4 / size), moved / bandwidth)
    return 2 * nnz * width / seconds, least / seconds, nnz * width * size / seconds


def plot(rows, path):
    names = list(dict.fromkeys((row["family"], row["matrix"]) for row in rows))
    figure, axes = plt.subplots(1, 3, figsize=(11, 7.5), sharey=True, layout="constrained")
    titles = {"spmm32": "SpMM, width 32", "spmm128": "SpMM, width 128", "spmv": "SpMV"}
    for axis, (call, title) in zip(axes, titles.items(), strict=True):
        cases = [row for row in rows if row["call"] == call]
        places = [names.index((row["family"], row["matrix"])) for row in cases]
        axis.barh(places, [over_peers(row) for row in cases], color="#7fb2d9", label="tuned")
        axis.plot([over_peers(row, "default") for row in cases], places, "k.", label="default")
        axis.axvline(1, color="black", linewidth=0.8)
        axis.set(title=title, xlabel="speed over the fastest peer")
    axes[0].set_yticks(range(len(names)), [f"{family}: {matrix}" for family, matrix in names], fontsize=8)
    axes[0].set_ylim(len(names) - 0.5, -0.5)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=90)


def main(results, picture):
    peak, levels = measure_ceilings()
    print(f"{CPU.name}, {THREADS} threads: FMA peak {peak / 1e9:.0f} GFLOP/s;", end=" ")
    print(", ".join(f"{name} {speed / 1e9:.0f} GB/s" for name, (_, speed) in levels.items()))
    rows = read(results)

    def mean_shares(family, calls):
        cases = [
            shares(row, peak, levels) for row in rows if row["family"] == family and row["call"] in calls
        ]
        return map(geometric_mean, zip(*cases, strict=True))

    print(
        "\n| Family | SpMM GFLOP/s | Share | Reads of X, GB/s | SpMV GFLOP/s | Share |\n" + "|---" * 6 + "|"
    )
    for family in sorted({row["family"] for row in rows}):
        flops, share, reads = mean_shares(family, SPMM)
        spmv_flops, spmv_share, _ = mean_shares(family, ("spmv",))
        spmm = f"{flops / 1e9:.0f} | {share:.0%} | {reads / 1e9:.0f}"
        print(f"| {family} | {spmm} | {spmv_flops / 1e9:.1f} | {spmv_share:.0%} |")
    plot(rows, picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
