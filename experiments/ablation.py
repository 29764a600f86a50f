"""What each format and knob is worth: take it out of the benchmark's winners, and time them again.

    python experiments/ablation.py results.csv FOLDER

Generated matrices add what the corpus lacks: one row with most of the entries, and a shuffled mesh.
"""

import json
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from benchmark import CALLS
from peers import placed
from summary import read

import autosparse as asp
from autosparse.backends.configs import KNOBS
from autosparse.measure.timing import time_in_turns

WORTHWHILE = 1.05


def winners(results, folder):
    for row in read(results):
        if row["call"] in ("spmm32", "spmm128", "spmv"):
            [path] = Path(folder).rglob(f"{row['matrix']}.*")
            yield (
                f"{row['matrix']} {row['call']}",
                asp.load(path),
                CALLS[row["call"]][0],
                json.loads(row["config"]),
            )
    rng, n = np.random.default_rng(0), 500_000
    hub = sp.vstack([sp.csr_array(np.ones((1, n))), sp.random_array((2000, n), density=10 / n, rng=rng)])
    yield "one long row spmv", asp.SparseTensor(hub), None, {"split": "entries"}
    mesh = asp.load("gen:fem:side=48,block=1").to_scipy()
    shuffle = rng.permutation(mesh.shape[0])
    yield "shuffled mesh spmm128", asp.SparseTensor(mesh[shuffle][:, shuffle]), 128, {"order": "neighbours"}


def without_each_choice(config, plain):
    """Configs that each undo one choice. Another format gives way to CSR on the same panels."""
    if config.format != "csr":
        kept = {
            name: config[name]
            for name in ("panel_kib", "pack", "index_bits", "chunks", "stream")
            if name in config
        }
        yield f"format = {config.format}", kept
    for name, value in config.items():
        if name != "format" and name in plain and value != plain[name]:
            yield f"{name} = {value}" if isinstance(value, str) else name, {**config, name: plain[name]}


def main(results, folder):
    gains = defaultdict(list)
    for case, A, width, choices in winners(results, folder):
        compile = partial(asp.compile, "spmm" if width else "spmv", A, width=width, dtype="float32")
        winner = compile(config={k: v for k, v in choices.items() if k in {"format", *KNOBS}})
        others = {
            name: compile(config=c)
            for name, c in without_each_choice(winner.config, compile(config="default").config)
        }
        X, Y = (placed(np.ones((side, *[width] * bool(width)), np.float32), 0) for side in A.shape[::-1])
        calls = [partial(kernel, X, out=Y) for kernel in (winner, *others.values())]
        full, *lacking = time_in_turns(calls, 0.25 * len(calls))
        for name, seconds in zip(others, lacking, strict=True):
            gains[name].append((seconds / full, case))
    print(
        "| Choice | Winners with it | Of those, over 5% slower without | Greatest gain |\n" + "|---" * 4 + "|"
    )
    for name, found in sorted(gains.items()):
        gain, case = max(found)
        print(f"| `{name}` | {len(found)} | {sum(g > WORTHWHILE for g, _ in found)} | {gain:.2f}x ({case}) |")


if __name__ == "__main__":
    main(*sys.argv[1:])
