"""Measure the reference log that the shipped cost model is trained on.

    python experiments/reference.py FOLDER --db results.db

It tunes the matrices in FOLDER and generated ones, for a spread of calls. The search is guided by a
model that is trained again as the log grows. A run that is stopped goes on from the log.
"""

import argparse
import functools
import math
import random
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import targets

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.measure.journal import workload_id
from autosparse.measure.limits import Limits
from autosparse.model import files
from autosparse.model.cost import CostModel
from autosparse.records import histories
from autosparse.records.connection import compact
from autosparse.search.runner import LocalRunner
from autosparse.search.tuner import Tuner

PER_FAMILY = {"rmat": 3, "social": 14, "clusters": 14, "words": 22, "fem": 4, "mesh": 26, "roads": 8}
PER_FAMILY |= {"stencil": 7, "circuit": 10, "program": 10, "pruned": 3, "layer": 22}
LARGE_PER_FAMILY = {"rmat": 2, "social": 3, "clusters": 4, "words": 2, "fem": 3, "mesh": 8, "roads": 2}
LARGE_PER_FAMILY |= {"stencil": 3, "layer": 2}
# The kinds of values that each family's users have, beside random ones. `targets.with_values` makes them.
USUAL_VALUES = dict.fromkeys(("rmat", "social", "clusters", "graph", "large"), ("ones", "ones", "scaled"))
USUAL_VALUES |= dict.fromkeys(("fem", "mesh", "roads", "stencil"), ("laplacian", "symmetric"))
USUAL_VALUES |= dict.fromkeys(("words", "rect", "program", "scientific"), ("ones", "counts"))

MAIN = [("spmv", {}), ("spmm", {"width": 32}), ("spmm", {"width": 128})]
OTHERS = [
    *[("spmm", {"width": width}) for width in (4, 8, 16, 64, 100, 256, None)],
    *[("spmm", {"width": width, "dtype": "float64"}) for width in (16, 64)],
    *[(op, call | {"target": "x86-64-v3"}) for op, call in MAIN] * 3,
    ("spmv", {"dtype": "float64", "target": "x86-64-v3"}),
    *[(op, call | {"threads": 1}) for op, call in MAIN],
    *[("sddmm", {"width": width}) for width in (32, 128)],
    *[("gspmm", {"width": width, "reduce": "max"}) for width in (32, 128)],
    ("gspmm", {"width": 64, "message": "copy", "reduce": "mean"}),
    ("attention", {"width": 64}),
    ("attention", {"width": 16, "heads": 8}),
    ("segment_sum", {"width": 64}),
    ("softmax", {}),
    *[("spgemm", {"dtype": "float64"})] * 4,
    *[("solve_triangular", {"dtype": "float64", "unit_diagonal": True})] * 4,
]
LINEAR = [("linear", {"width": width}) for width in (16, 128, 128, 512)]
MOST_BYTES = 350 << 20  # of the operands and the result
MOST_PRODUCTS = 20_000_000  # in a sparse times sparse product
TRIALS, SECONDS = 24, 9  # for each workload
UNGUIDED = 5  # one in so many is guided only by its nearest workloads, to find what the model overlooks
RETRAINED_AFTER = (90, 180, 300, 450, 600)  # jobs. Until the first, the shipped model is the guide
PASSES = 4  # in each, workloads of one call come together, and so share kernels


class Job(NamedTuple):
    source: str
    values: str
    op: str
    call: dict


def generated(family, rng, is_large):
    """Return a name with seeded options, for 20,000 to 1.5 million entries, or to 12 million if large."""

    def between(low, high):
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def share(low=0.0, high=1.0):
        return round(rng.uniform(low, high), 2)

    entries = between(2e6, 12e6) if is_large else between(2e4, 1.5e6)
    degree, length, block = between(3, 70), between(8, 200), rng.choice((1, 1, 1, 1, 2, 3, 3, 4, 5, 6))
    sparsity, dims = rng.choice((0.5, 0.7, 0.7, 0.8, 0.8, 0.9, 0.9, 0.95, 0.98)), rng.choice((2, 3))
    cols = rng.choice((256, 512, 512, 768, 1024, 2048, 2304, 3072, 4608))
    weights = {
        "rows": max(64, round(entries / cols / (1 - sparsity) / 64) * 64),
        "cols": cols,
        "sparsity": sparsity,
    }
    vocabulary = {"rows": max(200, entries // length), "cols": between(1000, 20000), "spread": share(0.1, 1)}
    if rng.random() < 0.4 and not is_large:  # an operand that leaves the caches, and some very long rows
        many, length = between(2e5, 2e6), between(30, 3000)
        vocabulary = {"rows": many // length, "cols": many // between(3, 20), "spread": share(0.5, 3)}
        vocabulary["skew"] = share(0.2, 1.3)
    few, wide = between(4 if is_large else 3, 16), max(1000, entries // 4)
    options = {
        "rmat": {"scale": round(math.log2(entries / degree)), "degree": degree},
        "social": {
            "nodes": entries // degree,
            "degree": degree,
            "skew": share(0.5, 1.8),
            "local": share(0, 0.6),
            "crawl": share(),
        },
        "clusters": {
            "nodes": entries // min(degree, 30),
            "degree": min(degree, 30),
            "size": between(10, 1000),
            "inside": share(0.5, 0.98),
            "skew": share(0.2, 1.3),
            "shuffle": rng.choice((0, 0.3, 1, 1)),
        },
        "words": vocabulary | {"length": length, "crawl": rng.choice((0, 0, 0.9))},
        "fem": {"side": max(3, round((entries / 27 / block**2) ** (1 / 3))), "block": block},
        "mesh": {
            "nodes": max(100, entries // few // block**2),
            "degree": few,
            "block": block,
            "dims": dims,
            "fixed": rng.choice((0, 0, 0.02, 0.1, 0.3)),
            "shuffle": rng.choice((0, 0, 0.05, 0.3, 1, 1)),
        },
        "roads": {
            "side": round(math.sqrt(min(entries, 4e6) / 3)),
            "kept": share(0.55, 1),
            "shuffle": rng.choice((0, 0.02, 0.1, 0.3, 1)),
        },
        "stencil": {"side": round((entries / (2 * dims + 1)) ** (1 / dims)), "dims": dims},
        "circuit": {
            "nodes": entries // (few // 2 + 3),
            "degree": few // 2 + 2,
            "rails": between(2, 200),
            "local": share(0.5, 1),
        },
        "program": {
            "rows": wide // between(2, 25),
            "cols": wide,
            "length": between(2, 7),
            "coupling": between(3, 2000),
        },
        "pruned": weights,
        "layer": weights | {"skew": share(0.1, 0.8), "block": rng.choice((1, 1, 1, 1, 1, 2, 4, 8))},
    }[family]
    return f"gen:{family}:{','.join(f'{name}={value}' for name, value in options.items())}"


def calls_on(family, rng, *, is_real):
    """Return the products to tune on one matrix, each with its kind of values."""

    def usual_values():
        return rng.choice(USUAL_VALUES.get(family, ["random"]))

    dtype = {"dtype": rng.choice(("float32", "float64"))}
    if is_real:
        calls = [("random", *call) for call in MAIN]
        return [*calls, (usual_values(), "spmv", {"dtype": "float64"})]
    spmm_values = "ones" if usual_values() == "ones" and rng.random() < 0.4 else "random"
    return [
        (usual_values() if rng.random() < 0.4 else "random", "spmv", dtype),
        (spmm_values, "spmm", {"width": rng.choice((32, 32, 64, 128, 128))}),
    ]


def plan(folder):
    """Return the jobs: SpMV and SpMM on every matrix, and another call on each that is not large."""
    rng, others, jobs = random.Random(0), [], []
    sources = [(str(path), path.parent.name, path.parent.name == "large") for path in targets.paths(folder)]
    for counts, is_large in ((PER_FAMILY, False), (LARGE_PER_FAMILY, True)):
        for family, count in counts.items():
            sources += [(generated(family, rng, is_large), family, is_large) for _ in range(count)]
    for source, family, is_large in sources:
        calls = calls_on(family, rng, is_real=not source.startswith("gen:"))
        if not is_large:
            others = others or rng.sample(OTHERS, len(OTHERS))
            calls.append(("random", *others.pop()))
        if family in ("pruned", "layer") and not is_large and rng.random() < 0.7:
            calls.append(("random", *rng.choice(LINEAR)))
        jobs += [Job(source, *call) for call in calls]
    return sorted(jobs, key=lambda job: (rng.randrange(PASSES), job.op, repr(job.call)))


load = functools.cache(targets.load)


def request_for(job):
    call = {"width": None, "dtype": "float32", "target": "cpu", "threads": None} | job.call
    where = {name: call.pop(name) for name in ("width", "dtype", "target", "threads")}
    A = asp.SparseTensor(targets.with_values(load(job.source), job.values).astype(where["dtype"]))
    return KernelRequest.of(job.op, A, format=None, params=call, **where)


def is_measurable(job):
    """Return whether the operator suits the matrix, and its arrays are small enough for quick trials."""
    S = load(job.source)
    is_square = S.shape[0] == S.shape[1]
    if job.op == "spgemm":
        second_row_lengths = np.diff(S.indptr) if is_square else np.bincount(S.indices)
        return second_row_lengths[S.indices].sum() <= MOST_PRODUCTS
    if job.op == "solve_triangular" or job.values in ("laplacian", "symmetric"):
        return is_square
    row_elements = (job.call.get("width") or 1) * job.call.get("heads", 1)
    return sum(S.shape) * row_elements * np.dtype(job.call.get("dtype", "float32")).itemsize <= MOST_BYTES


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="of .npz and .mtx files")
    parser.add_argument("--db", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=110, help="after which it stops")
    args = parser.parse_args()
    deadline, jobs = time.monotonic() + 60 * args.minutes, plan(args.folder)
    done = {id for id, history in histories.all_histories(args.db).items() if history.runoffs}
    model, trainings = files.shipped(), list(RETRAINED_AFTER)
    with LocalRunner() as worker:
        for number, job in enumerate(jobs):
            if time.monotonic() > deadline:
                break
            if not is_measurable(job) or workload_id((request := request_for(job)).workload) in done:
                continue
            if trainings and number >= trainings[0]:
                model = CostModel().trained_on(list(histories.all_histories(args.db).values()))
                trainings = [later for later in trainings if later > number]
            guide, name = model if number % UNGUIDED else CostModel(), Path(job.source).name
            tuner = Tuner(request.workload, request.pin, name=name, db=args.db, seed=number, model=guide)
            outcome = tuner.run(worker, Limits(time.monotonic(), SECONDS, TRIALS))
            gain = outcome.record.speedup("default")
            result = f"{outcome.trials} trials, {outcome.seconds:.1f} s, {gain:.2f}x"
            print(f"{number + 1}/{len(jobs)} {name} {job.values} {job.op} {job.call}: {result}", flush=True)
    compact(args.db)


if __name__ == "__main__":
    main()
