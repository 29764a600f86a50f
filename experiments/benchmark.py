"""Tune each matrix in a folder, then time autosparse beside the fastest libraries.

    python experiments/benchmark.py FOLDER [--daily | --targets] [--out results.csv]

The peers are FBGEMM, MKL, AOCL-Sparse, torch, SciPy and dense BLAS: `pip install ".[benchmarks]"` gets them.
docs/performance.md gives the method. A run that is stopped goes on from its CSV file.
"""

import argparse
import csv
import json
import math
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import peers
import scipy.sparse as sp
import targets
from racing import Peer, race
from summary import PEERS, print_summary

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.measure.limits import Limits
from autosparse.schedule.pin import Pin
from autosparse.search.runner import LocalRunner
from autosparse.search.tuner import Tuner

CALLS = {
    "spmm32": (32, "float32"),
    "spmm128": (128, "float32"),
    "spmv": (None, "float32"),
    "spmm64": (64, "float32"),
    "spmm8": (8, "float32"),
    "spmm100": (100, "float32"),
    "spmv-f64": (None, "float64"),
    "spmm32-f64": (32, "float64"),
    "spmm128-f64": (128, "float64"),
}
DAILY_MATRICES, DAILY_CALLS = 12, ["spmm32", "spmm128", "spmv"]
BUDGET, DAILY_BUDGET = 20.0, 10.0  # seconds
NAMES = ("tuned", "default", *PEERS)
KEY = ("family", "matrix", "call", "values")
COLUMNS = [*KEY, "rows", "cols", "nnz", "trials", "tuning_seconds"]
COLUMNS += [*NAMES, *(f"{name}_ordinary" for name in NAMES), "config"]


def tune(case, S, worker, db, budget):
    limits = Limits(time.monotonic(), budget, None)
    A = asp.SparseTensor(S)  # with the values that are raced, whose traits key the record
    job = KernelRequest.of(
        case.op, A, width=case.width, dtype=case.dtype, target=case.target, format=None, params={}
    )
    return Tuner(job.workload, Pin(), db=db).run(worker, limits)


def installed_libraries():
    """Return the sparse libraries to race, and name any peer that is missing."""
    libraries = [peers.autosparse_peer, peers.fbgemm_peer, peers.torch_peer, peers.scipy_peer]
    optional = [
        ("MKL", "mkl", peers.mkl_library(), peers.mkl_peer),
        ("AOCL-Sparse", "aoclda", peers.aocl_library(), peers.aocl_peer),
    ]
    for name, package, file, peer in optional:
        if file:
            libraries.append(peer)
        else:
            print(f"{name} is left out. On x86-64 Linux, `pip install {package}` gets it.", file=sys.stderr)
    return libraries


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="of .npz and .mtx files; a subfolder names their family")
    parser.add_argument("--out", type=Path, help="a CSV file to write, or to go on from")
    parser.add_argument(
        "--daily", action="store_true", help="12 evenly spaced matrices, in about ten minutes"
    )
    parser.add_argument("--targets", action="store_true", help="those and large ones, against the targets")
    parser.add_argument(
        "--stop-after", type=float, default=math.inf, help="seconds, after which no case starts"
    )
    parser.add_argument("--budget", type=float, help="seconds of tuning for each case: 20, or 10 on a subset")
    parser.add_argument("--calls", nargs="+", choices=CALLS)
    parser.add_argument("--ones", action="store_true", help="all values 1, not random")
    parser.add_argument("--target", default="cpu")
    args = parser.parse_args()
    args.paths = targets.paths(args.folder)
    if not args.paths:
        parser.error(f"no .npz or .mtx file in {args.folder}")
    args.budget = args.budget or (DAILY_BUDGET if args.daily or args.targets else BUDGET)
    args.calls = args.calls or (DAILY_CALLS if args.daily else list(CALLS))
    return args


def cases(args, done):
    """Yield the name and the matrix of each case that is not done."""
    daily = {args.paths[n * len(args.paths) // DAILY_MATRICES] for n in range(DAILY_MATRICES)}
    matrices = (
        targets.matrices(daily, args.paths)
        if args.targets
        else targets.files(sorted(daily) if args.daily else args.paths)
    )
    for matrix in matrices:
        S = matrix.load()
        usual = [(call, "ones" if args.ones else "random") for call in args.calls]
        for call, values in targets.calls(matrix, S) if args.targets else usual:
            if call in args.calls and (key := (matrix.family, matrix.name, call, values)) not in done:
                yield dict(zip(KEY, key, strict=True)), targets.with_values(S, values).astype(CALLS[call][1])


def main():
    args, start = arguments(), time.monotonic()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        file = stack.enter_context((args.out or scratch / "results.csv").open("a+", newline=""))
        file.seek(0)
        reader = csv.DictReader(file)
        if reader.fieldnames not in (None, COLUMNS):
            sys.exit(f"{args.out} has other columns than this benchmark writes: give --out a new file")
        done = {tuple(row[name] for name in KEY) for row in reader}
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        libraries = installed_libraries()
        sparse = [stack.enter_context(Peer(partial(peers.products, library))) for library in libraries]
        dense = stack.enter_context(Peer(partial(peers.products, peers.dense_peer)))
        worker = stack.enter_context(LocalRunner())
        for number, (name, S) in enumerate(cases(args, done)):
            sp.save_npz(path := str(scratch / "matrix.npz"), S, compressed=False)
            case = peers.Case(path, *CALLS[name["call"]], args.target, has_ordinary=not args.targets)
            db = str(scratch / f"{number}.db")  # every case starts from an empty log
            outcome = tune(case, S, worker, db, args.budget + args.targets * S.nnz / 2e6)
            record = outcome.record
            row = name | race(case, sparse + [dense] * (name["family"] == "pruned"), db)
            row |= {"rows": record.rows, "cols": record.cols, "nnz": record.nnz, "trials": outcome.trials}
            row |= {"tuning_seconds": f"{outcome.seconds:.1f}", "config": json.dumps(dict(record.config))}
            writer.writerow(row)
            file.flush()
            gains = (f"{float(row[n]) / float(row['tuned']):5.2f}x {n}" for n in NAMES[1:] if n in row)
            label = "{call:11} {matrix:22} {values:9}".format(**name)
            print(f"{label} {float(row['tuned']) * 1e6:8.1f} us", *gains, sep="  ", flush=True)
            if time.monotonic() - start > args.stop_after:
                return
        print_summary(Path(file.name))


if __name__ == "__main__":
    main()
