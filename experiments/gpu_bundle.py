"""Make the bundle that holds the GPU's contract checks and its benchmark.

    python experiments/gpu_bundle.py FOLDER BUNDLE --arch sm_90

docs/cuda.md says how to run it. With earlier results in the log, it chooses new candidates in their light.
"""

import argparse
import sys
from pathlib import Path

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.backends.configs import usable_formats
from autosparse.backends.defaults import default_config, with_defaults
from autosparse.bundle.writer import Bundle
from autosparse.hardware.devices import Gpu

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from cases import CASES
from support import generator_for, random_gpu_choices, random_matrix

CALLS = [("spmv", None), ("spmm", 32), ("spmm", 128), ("sddmm", 64)]
LARGE = ["gen:rmat:scale=18,degree=44", "gen:fem:side=36"]  # over ten million entries each
DTYPES = ["float32", "float32", "float64", "float16", "bfloat16"]


def add_checks(bundle, gpu):
    """Every case of the contract suite whose operator a bundle can name, in every format."""
    for case in CASES:
        if any(map(callable, case.params.values())):
            continue
        rng, params = generator_for(str(case)), case.declared() | case.params
        A = case.tensor(random_matrix(generator_for("checks"), 331, 501, 9000), rng, "float32")
        options = {"width": params.pop("width", None), "dtype": str(rng.choice(DTYPES)), "format": None}
        workload = KernelRequest.of(case.op, A, params=params, target=gpu, **options).workload
        drawn = [with_defaults(random_gpu_choices(rng, name), workload) for name in usable_formats(workload)]
        bundle.add_checks("contract", workload, [default_config(workload), *drawn])
    for op in ("transpose", "reshape", "fill_empty_rows"):
        workload = KernelRequest.of(
            op, A, width=None, dtype=None, format=None, params={}, target=gpu
        ).workload
        bundle.add_checks("contract", workload, [default_config(workload)])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="of .npz and .mtx files")
    parser.add_argument("bundle", type=Path, help="a new folder")
    parser.add_argument("--arch", required=True)
    parser.add_argument("--matrices", type=int, default=12, help="so many, evenly spaced among the files")
    parser.add_argument("--trials", type=int, default=12, help="candidates for each case")
    parser.add_argument("--db")
    args = parser.parse_args()
    paths = sorted(path for path in args.folder.rglob("*") if path.suffix in (".npz", ".mtx"))
    chosen = sorted({paths[n * len(paths) // args.matrices] for n in range(args.matrices)}) if paths else []
    gpu, bundle = Gpu.any_of(args.arch), Bundle(args.bundle, args.arch)
    add_checks(bundle, gpu)
    for source in (*chosen, *LARGE):
        A = asp.load(source)
        for op, width in CALLS:
            job = KernelRequest.of(op, A, width=width, dtype="float32", format=None, params={}, target=gpu)
            trials = args.trials // 2 if source in LARGE else args.trials
            bundle.add_search(A.name, job.workload, job.pin, trials, db=args.db)
    size = sum(file.stat().st_size for file in args.bundle.rglob("*") if file.is_file())
    print(f"{args.bundle}: {len(list(args.bundle.glob('kernels/*')))} kernels, {size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
