"""Time and peak memory on generated matrices of 10 and 50 million entries. Linux only.

Memory is the most that the tuning process and its worker held together, over what they hold for a
tiny matrix. The allowance is four times the CSR arrays, plus the dense operand and the result.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import scipy.sparse as sp

import autosparse as asp

MATRICES = ["fem:side=35", "fem:side=60", "rmat:scale=18,degree=44", "rmat:scale=20,degree=52"]
WIDTH, TRIALS = 32, 12


def resident_bytes(pid):
    """Of a process and its children."""
    with suppress(FileNotFoundError, ProcessLookupError):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 + sum(
            map(resident_bytes, children)
        )
    return 0


def tune(source, folder):
    command = [sys.executable, "-m", "autosparse", "tune", source, f"--width={WIDTH}", f"--trials={TRIALS}"]
    command += ["--json", "--db", tempfile.mktemp(dir=folder)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        peak = max(peak, resident_bytes(process.pid))
        time.sleep(0.01)
    return json.load(process.stdout)[0], peak


def seconds(function, *args, **options):
    start = time.perf_counter()
    function(*args, **options)
    return time.perf_counter() - start


def main():
    print(f"| Matrix | Entries | Features | {TRIALS} trials | Peak | Allowed | Gain |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        _, floor = tune("gen:fem:side=4", folder)
        for name in MATRICES:
            A, path = asp.load(f"gen:{name}"), f"{folder}/matrix.npz"
            sp.save_npz(path, A.to_scipy(), compressed=False)
            features = seconds(getattr, A, "features")
            record, peak = tune(path, folder)
            allowance = 4 * (8 * A.nnz + 4 * A.shape[0]) + sum(A.shape) * WIDTH * 4
            cells = [f"{features:.2f} s", f"{record['tuning_seconds']:.0f} s"]
            cells += [f"{size / 1e6:,.0f} MB" for size in (peak - floor, allowance)]
            cells.append(f"{record['baselines']['default'] / record['seconds']:.2f}x")
            print(f"| `gen:{name}` | {A.nnz / 1e6:.1f} M |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
