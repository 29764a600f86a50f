"""Measure the reference log that the shipped cost model is trained on.

    python experiments/reference.py FOLDER --db results.db

It tunes the matrices in FOLDER and generated ones, for a spread of calls. The search is guided by a
model that is trained again as the log grows. A run that is stopped goes on from the log.
"""

import argparse
import math
import random
import time
from pathlib import Path

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.backends.codegen import GENERATOR_VERSION
from autosparse.measure.journal import workload_id
from autosparse.measure.limits import Limits
from autosparse.model.cost import CostModel
from autosparse.records import histories
from autosparse.records.connection import compact
from autosparse.search.runner import LocalRunner
from autosparse.search.tuner import Tuner

PER_FAMILY = {"rmat": 8, "social": 30, "words": 42, "fem": 6, "mesh": 26, "stencil": 10, "circuit": 14}
PER_FAMILY |= {"program": 10, "pruned": 6, "layer": 28}
MAIN = [("spmv", {}), ("spmm", {"width": 32}), ("spmm", {"width": 128})]
OTHERS = [
    *[("spmv", {"dtype": "float64"})] * 3,
    *[("spmm", {"width": width}) for width in (4, 8, 16, 64, 64, 100, 256, None)],
    *[("spmm", {"width": width, "dtype": "float64"}) for width in (32, 128)],
    *[(op, call | {"target": "x86-64-v3"}) for op, call in MAIN] * 3,
    *[(op, call | {"threads": 1}) for op, call in MAIN],
    *[("sddmm", {"width": width}) for width in (32, 128)],
    *[("gspmm", {"width": width, "reduce": "max"}) for width in (32, 128)],
    ("gspmm", {"width": 64, "message": "copy", "reduce": "mean"}),
    ("attention", {"width": 64}),
    ("attention", {"width": 16, "heads": 8}),
    ("segment_sum", {"width": 64}),
    ("softmax", {}),
]
LINEAR = [("linear", {"width": width}) for width in (16, 128, 128, 512)]
MOST_BYTES = 300 << 20  # of the operands and the result
TRIALS, SECONDS = 28, 8  # for each workload
UNGUIDED = 4  # one in so many is guided only by its nearest workloads, to find what the model overlooks
PASSES = 4  # in each, workloads of one call come together, and so share kernels


def generated(family, rng):
    """A name with seeded options, for 10,000 to about 3 million entries."""

    def between(low, high):
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def share(low=0.0, high=1.0):
        return round(rng.uniform(low, high), 2)

    entries = between(10_000, 3e6 if rng.random() < 0.2 else 1e6)
    degree, length, block = between(3, 70), between(8, 200), rng.choice((1, 1, 2, 3, 3, 4, 6))
    sparsity, dims = rng.choice((0.5, 0.7, 0.7, 0.8, 0.8, 0.9, 0.9, 0.95, 0.98)), rng.choice((2, 3))
    cols = rng.choice((256, 512, 512, 768, 1024, 2048, 2304, 3072, 4608))
    weights = {
        "rows": max(64, round(entries / cols / (1 - sparsity) / 64) * 64),
        "cols": cols,
        "sparsity": sparsity,
    }
    vocabulary = {"rows": max(200, entries // length), "cols": between(1000, 20000), "spread": share(0.1, 1)}
    if rng.random() < 0.5:  # an operand that leaves the caches, and some very long rows
        many, length = between(2e5, 2e6), between(30, 3000)
        vocabulary = {"rows": many // length, "cols": many // between(3, 20), "spread": share(0.5, 3)}
        vocabulary["skew"] = share(0.2, 1.3)
    few, wide = between(3, 16), max(1000, entries // 4)
    options = {
        "rmat": {"scale": round(math.log2(entries / degree)), "degree": degree},
        "social": {
            "nodes": entries // degree,
            "degree": degree,
            "skew": share(0.5, 1.8),
            "local": share(0, 0.6),
            "crawl": share(),
        },
        "words": vocabulary | {"length": length, "crawl": rng.choice((0, 0, 0.9))},
        "fem": {"side": max(3, round((entries / 27 / block**2) ** (1 / 3))), "block": block},
        "mesh": {
            "nodes": max(100, entries // few // block**2),
            "degree": few,
            "block": block,
            "dims": dims,
            "fixed": rng.choice((0, 0.02, 0.1, 0.3)),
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
        "layer": weights | {"skew": share(0.1, 0.8), "block": rng.choice((1, 1, 1, 1, 1, 2, 4))},
    }[family]
    return f"gen:{family}:{','.join(f'{name}={value}' for name, value in options.items())}"


def plan(folder):
    """A real matrix gets each main call and another. A generated one gets two of them and another."""
    rng, others = random.Random(0), []
    real = [
        (str(path), path.parent.name) for path in sorted(folder.rglob("*")) if path.suffix in (".npz", ".mtx")
    ]
    made = [(generated(family, rng), family) for family, count in PER_FAMILY.items() for _ in range(count)]
    workloads = []
    for source, family in real + made:
        others = others or rng.sample(OTHERS, len(OTHERS))
        calls = [*rng.sample(MAIN, 2 if source.startswith("gen:") else 3), others.pop()]
        calls += [rng.choice(LINEAR)] * (family in ("pruned", "layer") and rng.random() < 0.7)
        workloads += [(rng.randrange(PASSES), repr(call), source, *call) for call in calls]
    return [workload[2:] for workload in sorted(workloads, key=lambda workload: workload[:3])]


def job_for(source, op, call):
    call = {"width": None, "dtype": None, "target": "cpu", "threads": None} | call
    where = {name: call.pop(name) for name in ("width", "dtype", "target", "threads")}
    return KernelRequest.of(op, asp.load(source), format=None, params=call, **where)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="of .npz and .mtx files")
    parser.add_argument("--db", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=110, help="after which it stops")
    args = parser.parse_args()
    deadline, workloads = time.monotonic() + 60 * args.minutes, plan(args.folder)
    done = {
        id for id, history in histories.all_histories(args.db, GENERATOR_VERSION).items() if history.runoffs
    }
    train_at = 0
    with LocalRunner() as worker:
        for number, (source, op, call) in enumerate(workloads):
            if time.monotonic() > deadline:
                break
            job = job_for(source, op, call)
            size = (
                sum(job.workload.pattern.shape)
                * job.workload.signature.iteration.size
                * job.workload.dtype.itemsize
            )
            if workload_id(job.workload) in done or size > MOST_BYTES:
                continue
            if number >= train_at:
                model = CostModel().trained_on(
                    list(histories.all_histories(args.db, GENERATOR_VERSION).values())
                )
                train_at = number + min(60, max(10, number // 3))
            guide = model if number % UNGUIDED else CostModel()
            tuner = Tuner(job.workload, job.pin, name=job.tensor.name, db=args.db, seed=number, model=guide)
            outcome = tuner.run(worker, Limits(time.monotonic(), SECONDS, TRIALS))
            result = (
                f"{outcome.trials} trials, {outcome.seconds:.1f} s, {outcome.record.speedup('default'):.2f}x"
            )
            print(f"{number + 1}/{len(workloads)} {job.tensor.name} {op} {call}: {result}", flush=True)
    compact(args.db)


if __name__ == "__main__":
    main()
