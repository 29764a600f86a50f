"""Write small files with whichever release of autosparse is on the path. README.md says how to run it."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import autosparse as asp

HERE = Path(__file__).parent
MATRIX = "gen:rmat:scale=5"
CALLS = [
    ("spmv", {}),
    ("spmv", {"dtype": "float64"}),
    ("spmm", {"width": 8}),
    ("spmm", {"width": 8, "dtype": "float16"}),
    ("spmm", {"width": 8, "dtype": "complex64"}),
    ("spmm", {}),
    ("gspmm", {"width": 8, "reduce": "max"}),
    ("gspmm", {"width": 8, "reduce": "mean"}),
    ("sddmm", {"width": 8}),
    ("attention", {"width": (2, 4)}),
    ("softmax", {}),
    ("transpose", {}),
]


def run(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True)


def write_log(name):
    """Tune each call, and note beside the log what this release finds in it."""
    log, A, answers = HERE / f"{name}.db", asp.load(MATRIX), []
    for op, arguments in CALLS:
        asp.tune(op, A, trials=3, threads=1, db=log, **arguments)
        record = asp.best(op, A, threads=1, db=log, **arguments)
        answer = {"op": op, "arguments": arguments, "config": dict(record.config), "seconds": record.seconds}
        answers.append(json.dumps(answer) + "\n")
    (HERE / f"{name}.jsonl").write_text("".join(answers))


def write_results(name):
    """Make a bundle and run it, which needs a GPU or an emulator of one."""
    search = ["--width", 8, "--target", "cuda", "--arch", "sm_90", "--trials", 2]
    run("-m", "autosparse", "tune", MATRIX, *search, "--bundle", "bundle")
    run("bundle")
    (HERE / f"{name}.jsonl").write_bytes(Path("bundle/results.jsonl").read_bytes())


def write_kernel(name):
    call = ["--width", 8, "--format", "padded", "--target", "x86-64-v3", "--threads", 2]
    run("-m", "autosparse", "export", MATRIX, *call, "-o", HERE / f"{name}.npz")


def write_model(name):
    """Train on a few searches for SpMV, and on no other operator."""
    for matrix in (MATRIX, "gen:stencil:side=20", "gen:fem:side=4"):
        asp.tune("spmv", asp.load(matrix), trials=16, threads=1)
    run("-m", "autosparse", "train", "--fresh", "-o", HERE / f"{name}.ubj")


WRITERS = {"log": write_log, "results": write_results, "kernel": write_kernel, "model": write_model}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["AUTOSPARSE_DB"] = f"{scratch}/results.db"
        os.environ["AUTOSPARSE_MODEL"] = f"{scratch}/model.ubj"
        os.environ["AUTOSPARSE_CACHE"] = f"{scratch}/cache"
        for name in sys.argv[1:]:
            WRITERS[name.partition("-")[0]](name)
