"""Tables from the benchmark's CSV file: python experiments/summary.py results.csv"""

import csv
import sys
from pathlib import Path
from statistics import geometric_mean

PEERS = ("mkl", "torch", "scipy", "dense")
SPMM, SPMV = ("spmm32", "spmm128"), ("spmv", "spmv-f64")


def read(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def over_peers(row, who="tuned", mode=""):
    return min(float(row[peer + mode]) for peer in PEERS if row[peer + mode]) / float(row[who + mode])


def over_default(row):
    return float(row["default"]) / float(row["tuned"])


LINES = [
    ("SpMM, widths 32 and 128", SPMM, over_peers),
    ("SpMM, width 32", ("spmm32",), over_peers),
    ("SpMM, width 128", ("spmm128",), over_peers),
    ("SpMM, width 8", ("spmm8",), over_peers),
    ("SpMM, width 100", ("spmm100",), over_peers),
    ("SpMM, float64, widths 32 and 128", ("spmm32-f64", "spmm128-f64"), over_peers),
    ("SpMM on ordinary arrays, widths 32 and 128", SPMM, lambda row: over_peers(row, mode="_ordinary")),
    ("SpMV, float32", ("spmv",), over_peers),
    ("SpMV, float64", ("spmv-f64",), over_peers),
    ("Default SpMM, widths 32 and 128", SPMM, lambda row: over_peers(row, "default")),
    ("Default SpMV, both dtypes", SPMV, lambda row: over_peers(row, "default")),
    ("Tuned over default SpMM, widths 32 and 128", SPMM, over_default),
    ("Tuned over default SpMV, both dtypes", SPMV, over_default),
]


def print_summary(path):
    rows = read(path)
    families = sorted({row["family"] for row in rows})
    print("\n| Case | All |", " | ".join(families), "| Worst |")
    print("|---" * (len(families) + 3) + "|")
    for title, calls, ratio in LINES:
        if chosen := [row for row in rows if row["call"] in calls]:
            groups = [chosen, *([row for row in chosen if row["family"] == family] for family in families)]
            means = [f"{geometric_mean(map(ratio, group)):.2f}" if group else "-" for group in groups]
            worst = min(chosen, key=ratio)
            print(f"| {title} |", " | ".join(means), f"| {ratio(worst):.2f} ({worst['matrix']}) |")


if __name__ == "__main__":
    print_summary(sys.argv[1])
