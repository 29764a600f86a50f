"""Ten million entries through `asp.load`, beside `scipy.io.mmread` on the same matrix.

python experiments/loading.py
"""

import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import scipy.io
import scipy.sparse as sp
from pyarrow import csv, table

import autosparse as asp

ENTRIES, SIDE, ROUNDS = 10_000_000, 1_000_000, 5


def race(*calls):
    times = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return map(median, times)


def main():
    rng = np.random.default_rng(0)
    shuffled = sp.coo_array(
        (rng.standard_normal(ENTRIES), np.divmod(rng.choice(SIDE**2, ENTRIES, False), SIDE))
    )
    with tempfile.TemporaryDirectory() as scratch:
        mtx, edges = Path(scratch, "m.mtx"), Path(scratch, "m.tsv")
        for order, matrix in {"sorted": shuffled.tocsr().tocoo(), "shuffled": shuffled}.items():
            for field in ("real", "pattern"):
                scipy.io.mmwrite(mtx, matrix, field=field)
                columns = {"from": matrix.row, "to": matrix.col} | (
                    {"weight": matrix.data} if field == "real" else {}
                )
                csv.write_csv(table(columns), edges, csv.WriteOptions(delimiter="\t"))
                theirs, ours, listed = race(
                    partial(scipy.io.mmread, mtx), *(partial(asp.load, p) for p in (mtx, edges))
                )
                ratios = f"Matrix Market {ours / theirs:.2f}x, edge list {listed / theirs:.2f}x"
                print(f"{order} {field}: mmread {theirs:.2f} s, {ratios}")


if __name__ == "__main__":
    main()
