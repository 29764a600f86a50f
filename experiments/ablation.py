"""What each format and knob is worth: take it out of the benchmark's winners, and time them again.

    python experiments/ablation.py results.csv FOLDER

Generated matrices add what the corpus lacks: one row with most of the entries, and blocks at an offset.
"""

import json
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import targets
from benchmark import CALLS
from peers import placed
from summary import read

import autosparse as asp
from autosparse.measure.timing import time_in_turns

WORTHWHILE = 1.05
SECONDS, ROUNDS = 0.1, 7  # that each config gets at least

# What each format gives way to, with the same values for the knobs that both have. Otherwise it is CSR.
SIMPLER = {"ell": "sell", "dia": "sell", "window": "sell", "ubsr": "bsr", "sbsr": "bsr"}


def winners(results, folder):
    """Yield each case's name, its matrix, its width and its winner."""
    paths = targets.paths(Path(folder))
    matrices = {matrix.name: matrix for matrix in targets.matrices(paths, paths)}
    for row in read(results):
        width, dtype = CALLS[row["call"]]
        values = row.get("values", "random")
        S = targets.with_values(matrices[row["matrix"]].load(), values).astype(dtype)
        name = f"{row['matrix']} {row['call']}" + ("" if values == "random" else f", {values}")
        yield name, S, width, json.loads(row["config"])
    rng, n = np.random.default_rng(0), 500_000
    hub = sp.vstack([sp.csr_array(np.ones((1, n))), sp.random_array((2000, n), density=10 / n, rng=rng)])
    yield "one long row spmv", hub, None, {"split": "entries"}
    shifted = sp.block_diag([sp.eye_array(2), asp.load("gen:fem:side=16,block=5").to_scipy()], format="csr")
    yield "offset blocks spmv", shifted, None, {"format": "ubsr", "block_rows": 5, "block_cols": 5}


def simpler_format(config):
    kept = ("panel_kib", "pack", "index_bits", "chunks", "stream", "prefetch")
    choices = {
        name: config[name] for name in (*kept, "slice_height", "block_rows", "block_cols") if name in config
    }
    choices["format"] = SIMPLER.get(config.format, "csr")
    if config.format == "sbsr":
        return choices | dict.fromkeys(("block_rows", "block_cols"), config["block_size"])
    if config.format == "ell":
        return {**config, **choices}
    return choices if config["order"] in ("natural", "length") else choices | {"order": config["order"]}


def without_each_choice(config, plain):
    """Yield the name of each choice in which a config differs from the default, and the config without it."""
    if config.format != "csr":
        yield f"format = {config.format}", simpler_format(config)
    plain = {"tile_tasks": False, "prefetch": 0, "stream": False, **plain}
    for name, value in config.items():
        if name != "format" and name in plain and value != plain[name]:
            yield f"{name} = {value}" if isinstance(value, str) else name, {**config, name: plain[name]}


def calls_of(S, width, choices):
    """Return the winner's call, and by each choice the call that lacks it."""
    compile = partial(asp.compile, "spmm" if width else "spmv", asp.SparseTensor(S), width=width)
    X, Y = (placed(np.ones((side, *[width] * bool(width)), S.dtype), 0) for side in S.shape[::-1])
    winner, others = compile(config=choices), {}
    for name, config in without_each_choice(winner.config, compile(config="default").config):
        try:
            others[name] = partial(compile(config=config), X, out=Y)
        except asp.InputError:  # it would be mostly padding, so CSR stands in
            others[name] = partial(compile(config="default"), X, out=Y)
    return partial(winner, X, out=Y), others


def gains_of(winner, others):
    [seconds] = time_in_turns([winner], 0)
    full, *lacking = time_in_turns(
        [winner, *others.values()], max(SECONDS, ROUNDS * seconds) * (1 + len(others))
    )
    return {name: each / full for name, each in zip(others, lacking, strict=True)}


def print_table(gains_by_case):
    gains = defaultdict(list)
    for case, found in gains_by_case.items():
        for name, gain in found.items():
            gains[name].append((gain, case))
    print("| Choice | Winners with it | Of those, over 5% slower without | Greatest gain |")
    print("|---" * 4 + "|")
    for name, found in sorted(gains.items()):
        gain, case = max(found)
        print(f"| `{name}` | {len(found)} | {sum(g > WORTHWHILE for g, _ in found)} | {gain:.2f}x ({case}) |")


if __name__ == "__main__":
    print_table({name: gains_of(*calls_of(*case)) for name, *case in winners(*sys.argv[1:])})
