"""Tables from the benchmark's CSV file: python experiments/summary.py results.csv"""

import csv
import sys
from collections import Counter
from pathlib import Path
from statistics import geometric_mean

PEERS = ("fbgemm", "mkl", "aocl", "torch", "scipy", "dense")
SPMM, SPMV = ("spmm32", "spmm128"), ("spmv", "spmv-f64")


def read(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def peer_seconds(row, mode=""):
    """Return the time of each peer that ran in this case."""
    return {peer: float(row[peer + mode]) for peer in PEERS if row.get(peer + mode)}


def over_peers(row, who="tuned", mode=""):
    return min(peer_seconds(row, mode).values()) / float(row[who + mode])


def fastest_peer(row):
    seconds = peer_seconds(row)
    return min(seconds, key=seconds.get)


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


HEADLINES = {
    "SpMM, float32, widths 32 and 128": SPMM,
    "SpMV, float32": ("spmv",),
    "SpMM, float64, widths 32 and 128": ("spmm32-f64", "spmm128-f64"),
    "SpMV, float64": ("spmv-f64",),
}


LARGE = 1_000_000  # entries

# The calls, whether their values are random, whether their matrices are large (None for any), and the target.
TARGETS = {
    "SpMV, float32, random values, under 1M entries": (("spmv",), True, False, 1.8),
    "SpMV, float64, random values, from 1M entries": (("spmv-f64",), True, True, 1.8),
    "SpMV, float64: Laplacians, stencils, symmetric matrices, graphs without values": (
        ("spmv-f64",),
        False,
        None,
        2.5,
    ),
    "SpMM, float32, widths 32 and 128, under 1M entries": (SPMM, True, False, 1.9),
    "SpMM, float32, width 64, from 1M entries": (("spmm64",), True, True, 2.6),
}
WORST_TARGET = 1.0


def print_targets(rows):
    """Print each of `TARGETS`, and last the worst of all their cases."""
    print("\n| Case | Cases | Default | Tuned | Target | Worst tuned |\n" + "|---" * 6 + "|")
    counted = []
    for title, (calls, is_random, is_large, target) in TARGETS.items():
        chosen = [row for row in rows if row["call"] in calls and (row["values"] == "random") == is_random]
        if chosen := [row for row in chosen if is_large in (None, int(row["nnz"]) >= LARGE)]:
            means = (geometric_mean(over_peers(row, who) for row in chosen) for who in ("default", "tuned"))
            worst = min(chosen, key=over_peers)
            cells = " | ".join(f"{mean:.2f}" for mean in means)
            print(
                f"| {title} | {len(chosen)} | {cells} | {target} |",
                f"{over_peers(worst):.2f} ({worst['matrix']}) |",
            )
            counted += chosen
    default, tuned = (min(over_peers(row, who) for row in counted) for who in ("default", "tuned"))
    print(
        f"| The worst case of any of them | {len(counted)} | {default:.2f} | {tuned:.2f} | {WORST_TARGET} | |"
    )


def print_scope(rows):
    """Print the range of the matrices' sizes, and the peers that ran."""
    ranges = []
    for column, unit in (("rows", "rows"), ("cols", "columns"), ("nnz", "entries")):
        sizes = [int(row[column]) for row in rows]
        ranges.append(f"{min(sizes):,} to {max(sizes):,} {unit}")
    matrices = {(row["family"], row["matrix"]) for row in rows}
    raced = [peer for peer in PEERS if any(row.get(peer) for row in rows)]
    print(f"\n{len(matrices)} matrices: {', '.join(ranges)}.")
    print(f"Speed over the fastest of {', '.join(raced)} in each case, as geometric means.")


def print_headlines(rows):
    """Print the default and the tuned kernel's mean and worst case, and how often each peer led the rest."""
    print("\n| Case | Default | Worst default | Tuned | Worst tuned | Fastest peer |")
    print("|---" * 6 + "|")
    for title, calls in HEADLINES.items():
        chosen = [row for row in rows if row["call"] in calls]
        if not chosen:
            continue
        cells = [title]
        for who in ("default", "tuned"):
            ratios = [over_peers(row, who) for row in chosen]
            worst = chosen[ratios.index(min(ratios))]
            cells += [f"{geometric_mean(ratios):.2f}", f"{min(ratios):.2f} ({worst['matrix']})"]
        wins = Counter(map(fastest_peer, chosen)).most_common()
        cells.append(", ".join(f"{peer} {count}" for peer, count in wins))
        print("|", " | ".join(cells), "|")


def print_each_peer(rows):
    """Print the tuned kernel's speed over each peer alone, on the cases that the peer ran."""
    print("\n| Tuned over |", " | ".join(PEERS), "|")
    print("|---" * (len(PEERS) + 1) + "|")
    for title, calls in HEADLINES.items():
        chosen = [row for row in rows if row["call"] in calls]
        if not chosen:
            continue
        cells = [title]
        for peer in PEERS:
            ratios = [float(row[peer]) / float(row["tuned"]) for row in chosen if row.get(peer)]
            cells.append(f"{geometric_mean(ratios):.2f}" if ratios else "-")
        print("|", " | ".join(cells), "|")


def print_families(rows):
    """Print each of `LINES`, over all matrices and for each family."""
    families = sorted({row["family"] for row in rows})
    print("\n| Case | All |", " | ".join(families), "| Worst |")
    print("|---" * (len(families) + 3) + "|")
    for title, calls, ratio in LINES:
        if chosen := [row for row in rows if row["call"] in calls]:
            groups = [chosen, *([row for row in chosen if row["family"] == family] for family in families)]
            means = [f"{geometric_mean(map(ratio, group)):.2f}" if group else "-" for group in groups]
            worst = min(chosen, key=ratio)
            print(f"| {title} |", " | ".join(means), f"| {ratio(worst):.2f} ({worst['matrix']}) |")


def print_summary(path):
    rows = read(path)
    print_scope(rows)
    if not any(row["tuned_ordinary"] for row in rows):  # it was run with --targets
        print_targets(rows)
        return
    print_headlines(rows)
    print_each_peer(rows)
    print_families(rows)


if __name__ == "__main__":
    print_summary(sys.argv[1])
