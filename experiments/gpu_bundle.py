"""Make the folder that checks autosparse on a GPU machine with no network and no TVM.

    python experiments/gpu_bundle.py DIR --arch sm_90

It is a bundle of the contract checks and a benchmark, with the GPU tests, the timings beside PyG, and the
packages that those need. docs/cuda.md says how to run it. Earlier results in the log guide its candidates.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.backends.configs import usable_formats
from autosparse.backends.defaults import default_config, with_defaults
from autosparse.bundle.writer import Bundle
from autosparse.hardware.devices import Gpu

REPOSITORY = Path(__file__).resolve().parents[1]
sys.path.append(str(REPOSITORY / "tests"))
import stand_in  # noqa: E402
from cases import CASES  # noqa: E402
from support import generator_for, random_gpu_choices, random_matrix  # noqa: E402

CALLS = [
    ("spmv", None, "float32"),
    ("spmm", 32, "float32"),
    ("spmm", 128, "float32"),
    ("spmm", 128, "float16"),
    ("sddmm", 64, "float32"),
    ("sddmm", 64, "float16"),
]
CARRIED = ["ml-dtypes", "xxhash", "cachetools", "platformdirs", "threadpoolctl", "pytest", "torch-geometric"]
SMALL = ["gen:rmat:scale=14", "gen:fem:side=12", "gen:stencil:side=40"]  # if no folder of matrices is given
LARGE = ["gen:rmat:scale=18,degree=44", "gen:fem:side=36"]  # over ten million entries each
DTYPES = ["float32", "float32", "float64", "float16", "bfloat16"]


def add_checks(bundle, gpu):
    """Add every case of the contract suite whose operator a bundle can name, in every format."""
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


def add_benchmark(bundle, gpu, sources, trials, db):
    for source in sources:
        A = asp.load(source)
        for op, width, dtype in CALLS:
            request = KernelRequest.of(op, A, width=width, dtype=dtype, format=None, params={}, target=gpu)
            bundle.add_search(A.name, request.workload, request.pin, trials, db=db)


def add_product_checks(folder, arch):
    """Add the tests and timings, with the source of each kernel that they ask for on the stand-in."""
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(REPOSITORY / "experiments" / "gpu_check", folder, ignore=ignored, dirs_exist_ok=True)
    shutil.copytree(REPOSITORY / "tests" / "gpu", folder / "tests", ignore=ignored, dirs_exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        (sources := Path(scratch, "sources")).mkdir()
        environment = on_stand_in(Path(scratch), arch) | {
            "STAND_IN_KEEPS_SOURCES": str(sources),
            "AUTOSPARSE_CACHE": f"{scratch}/cache",
            "AUTOSPARSE_DB": f"{scratch}/results.db",
            "AUTOSPARSE_MODEL": f"{scratch}/model.ubj",
        }
        environment["PYTHONPATH"] = os.pathsep.join([str(folder), environment["PYTHONPATH"]])
        pytest = [
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "-c",
            os.devnull,
            f"--rootdir={folder}",
            f"--confcutdir={folder}",
            "tests",
        ]
        for command in (pytest, ["timings.py"]):
            done = subprocess.run(
                [sys.executable, *command], cwd=folder, env=environment, capture_output=True
            )
            if done.returncode:
                sys.exit(f"This failed on the stand-in:\n{done.stdout.decode()}{done.stderr.decode()}")
        shutil.copytree(sources, folder / "kernels", dirs_exist_ok=True)
        (folder / "product_kernels.txt").write_text(
            "\n".join(sorted(file.stem for file in sources.iterdir()))
        )


def add_wheels(folder, python_version):
    """Download what an image for GPUs may lack, for Linux on x86-64."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    declared = [*project["dependencies"], *project["optional-dependencies"]["tests"]]
    requirements = {line for line in declared if re.match(r"[\w-]+", line)[0] in CARRIED}
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("2014", "_2_17", "_2_27", "_2_28")]
    options = ["--quiet", "--only-binary=:all:", f"--python-version={python_version}", *platforms]
    wheels = folder / "wheels"
    subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, "-d", wheels, *requirements], check=True
    )
    for wheel in wheels.glob("numpy-*"):
        wheel.unlink()


def on_stand_in(scratch, arch):
    """Return an environment in which a process finds the stand-in, as a GPU of this architecture."""
    settings = {"STAND_IN_ARCH": arch.removeprefix("sm_"), "PYTHONDONTWRITEBYTECODE": "1"}
    return os.environ | stand_in.build(scratch / "stand-in") | settings


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--arch", required=True, help="the GPU's, such as sm_90")
    parser.add_argument("--python", default="3.12", help="the GPU machine's version (default: 3.12)")
    parser.add_argument("--corpus", type=Path, help="a folder of .npz and .mtx files for the benchmark")
    parser.add_argument("--matrices", type=int, default=10, help="so many, evenly spaced among those files")
    parser.add_argument("--trials", type=int, default=12, help="candidates for each case; 0 for no benchmark")
    parser.add_argument("--db")
    args = parser.parse_args()
    folder, sources = args.folder.resolve(), SMALL
    if args.corpus:
        paths = sorted(path for path in args.corpus.rglob("*") if path.suffix in (".npz", ".mtx"))
        if not paths:
            parser.error(f"{args.corpus} has no .npz or .mtx file")
        sources = sorted({paths[n * len(paths) // args.matrices] for n in range(args.matrices)})
    gpu, bundle = Gpu.any_of(args.arch), Bundle(folder, args.arch)
    add_wheels(folder, args.python)
    add_product_checks(folder, args.arch)
    add_checks(bundle, gpu)
    if args.trials:
        add_benchmark(bundle, gpu, sources, args.trials, args.db)
        add_benchmark(bundle, gpu, LARGE, args.trials, args.db)
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    print(f"{folder}: {len(list(folder.glob('kernels/*')))} kernels, {size / 2**20:.1f} MiB")
    print(f"Copy it to the GPU machine, and there run `python {folder.name}`.")


if __name__ == "__main__":
    main()
