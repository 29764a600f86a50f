"""How long a prediction and a search of 16 trials take, for the matrices of about a million entries.

    python experiments/latency.py FOLDER

The helper process and the measuring one are up. The log and the kernel cache are empty for each case.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from reference import MAIN, job_for

import autosparse as asp
from autosparse.backends.base import PackedKernel
from autosparse.backends.cpu.backend import BACKEND
from autosparse.backends.cpu.modules import load_code
from autosparse.backends.cpu.plan import CpuPlan
from autosparse.backends.cpu.values import pack_values
from autosparse.dispatch import choice as dispatch
from autosparse.measure.limits import Limits
from autosparse.search.runner import LocalRunner
from autosparse.search.tuner import Tuner


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def choose_and_pack(job):
    config, _ = dispatch.choose(job.workload, job.pin, None)
    plan = CpuPlan.of(job.workload, config)
    pack_values(PackedKernel(job.workload, plan, None, BACKEND.pack(job.workload, plan)), job.tensor.stored)


def measure(path, op, call):
    packing = seconds(lambda: choose_and_pack(job_for(path, op, call))) - seconds(
        lambda: job_for(path, op, call)
    )
    load_code.cache_clear()
    job, small = job_for(path, op, call), job_for("gen:stencil:side=8", "softmax", {})
    compiling = seconds(lambda: asp.compile(op, job.tensor, **call))
    os.environ["AUTOSPARSE_CACHE"] += "-worker"
    with LocalRunner() as worker:
        Tuner(small.workload, small.pin).run(worker, Limits(time.monotonic(), None, 1))
        tuning = seconds(lambda: Tuner(job.workload, job.pin).run(worker, Limits(time.monotonic(), None, 16)))
    return f"choice and packing {packing:.2f} s, compile {compiling:.2f} s, 16 trials {tuning:.1f} s"


def main():
    asp.compile("spmm", asp.load("gen:fem:side=3"), width=3)
    for path in sorted(map(str, Path(sys.argv[1]).rglob("*.npz"))):
        if 0.8e6 < (nnz := asp.load(path).nnz) < 1.2e6:
            for op, call in MAIN:
                with tempfile.TemporaryDirectory() as scratch:
                    os.environ |= {
                        "AUTOSPARSE_DB": f"{scratch}/log.db",
                        "AUTOSPARSE_CACHE": f"{scratch}/cache",
                    }
                    print(f"{Path(path).stem} ({nnz:,}) {op} {call}: {measure(path, op, call)}", flush=True)


if __name__ == "__main__":
    main()
