"""Tune the other operators on each matrix in a folder, and time them beside torch, SciPy and PyG.

    python experiments/operators.py FOLDER [--out results.csv]

docs/performance.md gives the method. A run that is stopped goes on from its CSV file.
"""

import argparse
import csv
import json
import math
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import operator_peers as peers
import targets
from racing import Peer, race
from summary import read

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.measure.limits import Limits
from autosparse.schedule.pin import Pin
from autosparse.search.runner import LocalRunner
from autosparse.search.tuner import Tuner

CALLS = {
    "sddmm 32": (32,),
    "sddmm 128": (128,),
    "softmax": (),
    "softmax 8": (8,),
    "gspmm 32": (32,),
    "gspmm 128": (128,),
    "segment_sum 32": (32,),
    "segment_sum 128": (128,),
    "attention 1x64": (1, 64),
    "attention 8x16": (8, 16),
    "linear 128": (128,),
    "transpose": (),
    "reshape": (),
    "fill_empty_rows": (),
    "add": (),
}
PEERS, OURS = ("torch", "pyg", "scipy"), ("tuned", "default", "function")
COLUMNS = ["family", "matrix", "call", "trials", *OURS, *PEERS, "config"]
MOST_CELLS = 1 << 27  # of a dense result of `add`


def tune(case, A, worker, db, budget):
    params = case.arguments
    job = KernelRequest.of(
        case.op, A, width=params.pop("width", None), dtype="float32", format=None, params=params
    )
    return Tuner(job.workload, Pin(), db=db).run(worker, Limits(time.monotonic(), budget, None))


def gain(row, who):
    return min(float(row[peer]) for peer in PEERS if row.get(peer)) / float(row[who])


def print_summary(path):
    rows = read(path)
    families = sorted({row["family"] for row in rows})
    print(
        "\n| Call | Default | Tuned |",
        " | ".join(families),
        "| Worst |\n" + "|---" * (len(families) + 4) + "|",
    )
    for call in CALLS:
        for who in ("tuned", "function"):
            if chosen := [row for row in rows if row["call"] == call and row[who]]:
                groups = [chosen, *([row for row in chosen if row["family"] == name] for name in families)]
                means = [
                    f"{geometric_mean(gain(r, who) for r in group):.2f}" if group else "-" for group in groups
                ]
                default = f"{geometric_mean(gain(row, 'default') for row in chosen):.2f}"
                cells = (
                    [call, default, *means]
                    if who == "tuned"
                    else [f"{call}, as a function", means[0], "-", *means[1:]]
                )
                worst = min(chosen, key=partial(gain, who=who))
                print("|", " | ".join(cells), f"| {gain(worst, who):.2f} ({worst['matrix']}) |")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="of .npz and .mtx files; a subfolder names their family")
    parser.add_argument("--out", type=Path, help="a CSV file to write, or to go on from")
    parser.add_argument("--budget", type=float, default=5.0, help="seconds of tuning for each case")
    parser.add_argument("--every", type=int, default=1, help="take only every so many of the matrices")
    parser.add_argument("--ops", nargs="+", default=[call.split()[0] for call in CALLS])
    args = parser.parse_args()
    paths = targets.paths(args.folder)[:: args.every]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        file = stack.enter_context((args.out or scratch / "results.csv").open("a+", newline=""))
        done = {(row["matrix"], row["call"]) for row in read(file.name)}
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        libraries = (peers.autosparse_library, peers.torch_library, peers.scipy_library)
        contestants = [stack.enter_context(Peer(partial(peers.calls_of, library))) for library in libraries]
        worker = stack.enter_context(LocalRunner())
        for call, features in CALLS.items():
            op = call.split()[0]
            for path in (path for path in paths if op in args.ops and (path.stem, call) not in done):
                case, A = peers.Case(str(path), op, features), asp.load(path)
                if op == "add" and math.prod(A.shape) > MOST_CELLS:
                    continue
                db = str(scratch / f"{call}-{path.stem}.db")  # every case starts from an empty log
                outcome = tune(case, A, worker, db, args.budget)
                row = {
                    "family": path.parent.name,
                    "matrix": path.stem,
                    "call": call,
                    "trials": outcome.trials,
                }
                row |= race(case, contestants, db) | {"config": json.dumps(dict(outcome.record.config))}
                writer.writerow(row)
                file.flush()
                gains = (f"{gain(row, who):5.2f}x {who}" for who in OURS if who in row)
                print(
                    f"{call:16} {path.stem:22} {float(row['tuned']) * 1e6:9.1f} us",
                    *gains,
                    sep="  ",
                    flush=True,
                )
        print_summary(file.name)


if __name__ == "__main__":
    main()
