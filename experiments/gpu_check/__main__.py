"""Check autosparse on this machine's GPU: its tests, its time beside PyG, and its kernels beside cuSPARSE.

It needs NumPy, SciPy, torch, CuPy and NVIDIA's Python packages, and carries all else. Every step writes its
files as it goes, and a summary is printed last, also after SIGTERM or Ctrl-C. It exits with 1 on a failure.
"""

import argparse
import importlib.metadata
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from autosparse.bundle import needs
from autosparse.errors import AutosparseError, InputError

FOLDER = Path(__file__).resolve().parent
ON_STAND_IN = "STAND_IN" in os.environ
NEEDS = needs.RUNNER_NEEDS | {
    **{name: name for name in ("torch", "ml_dtypes", "xxhash", "cachetools", "platformdirs", "pytest")},
    "torch_geometric": "torch-geometric",
    **({} if ON_STAND_IN else {"cupy": "cupy"}),  # the stand-in imitates it
}
TESTS_SHARE, TIMINGS_SHARE = 0.5, 0.25  # the most that each may take of the time that is left


def unpack_missing_wheels(site):
    """Unpack the carried packages that this Python lacks, for this process and those that it starts."""
    for wheel in FOLDER.glob("wheels/*.whl"):
        try:
            importlib.metadata.version(wheel.name.partition("-")[0])
        except importlib.metadata.PackageNotFoundError:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
    sys.path.append(str(site))
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(FOLDER), os.environ.get("PYTHONPATH"), str(site)])
    )


def require_gpu():
    import torch

    from autosparse.backends.cuda import nvrtc
    from autosparse.bundle.runner import gpu_for

    nvrtc.require()
    gpu = gpu_for(FOLDER, "cuda")
    if not ON_STAND_IN and not torch.cuda.is_available():
        raise InputError(f"torch {torch.__version__} cannot use {gpu.name}")
    return gpu


def fill_kernel_cache(arch):
    """Compile the kernels of the tests and timings, which then run as a deployed program does."""
    from autosparse.backends.cuda.modules import cached_binary
    from autosparse.hardware.threads import allowed_threads

    def compile(digest):
        with suppress(AutosparseError):  # the test that needs this kernel will fail
            cached_binary(digest, arch, (FOLDER / "kernels" / f"{digest}.cu").read_text)

    with ThreadPoolExecutor(allowed_threads()) as pool:
        list(pool.map(compile, (FOLDER / "product_kernels.txt").read_text().split()))


class Check:
    def __init__(self, out, deadline):
        self.out, self.deadline = out, deadline
        self.summary, self.failed = [], False

    def note(self, *lines):
        self.summary += lines
        (self.out / "summary.txt").write_text("\n".join([*self.summary, ""]))

    def run_step(self, name, share, arguments, lines_for_summary):
        """Run a Python command, with its output in NAME.log."""
        log, seconds = self.out / f"{name}.log", share * (self.deadline - time.monotonic())
        print(f"Running the {name}, with their output in {log}", flush=True)
        outcome = "was cut off"
        try:
            with log.open("w") as file:
                command = [sys.executable, "-u", *arguments]
                done = subprocess.run(command, stdout=file, stderr=file, cwd=FOLDER, timeout=seconds)
            outcome = "failed" if done.returncode else None
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        finally:
            self.note(*lines_for_summary(log.read_text(errors="replace").splitlines()))
            if outcome:
                self.failed = True
                self.note(f"FAILED: the step '{name}' {outcome}. See {log.name}")

    def run_bundle(self, only_checks):
        from autosparse.bundle.runner import BundleRun

        with BundleRun(FOLDER, "cuda", self.deadline, self.out / "results.jsonl") as run:
            try:
                run.run(only_checks=only_checks)
            finally:
                self.note(*run.summary())
                self.failed |= run.failed


def summary_of_tests(lines):
    """Count the outcomes in pytest's verbose output, which may have been cut off."""
    outcomes = re.findall(r"^\S+::(.+) (PASSED|FAILED|ERROR|SKIPPED)", "\n".join(lines), re.MULTILINE)
    counts = Counter(outcome.lower() for _, outcome in outcomes)
    failures = [f"{outcome}: {test}" for test, outcome in outcomes if outcome in ("FAILED", "ERROR")]
    return [*failures[:8], "Tests: " + (", ".join(f"{n} {name}" for name, n in counts.items()) or "none")]


def summary_of_timings(lines):
    return [line for line in lines if line.startswith(("Host time", "Epoch"))]


def check_gpu(args, scratch):
    deadline = time.monotonic() + 60 * args.minutes
    os.environ.update(
        AUTOSPARSE_CACHE=str(scratch / "cache"),
        AUTOSPARSE_DB=str(scratch / "results.db"),
        AUTOSPARSE_MODEL=str(scratch / "model.ubj"),
    )
    unpack_missing_wheels(scratch / "site")
    needs.require(NEEDS)
    gpu = require_gpu()
    args.out.mkdir(parents=True, exist_ok=True)
    check = Check(args.out.resolve(), deadline)
    check.note(gpu.name)
    try:
        fill_kernel_cache(gpu.arch)
        pytest = ["-m", "pytest", "-v", "-rfE", "--tb=short", "-p", "no:cacheprovider", "-c", os.devnull]
        # If the folder lies in a clone, the clone's conftest.py would give the tests an empty kernel cache.
        pytest += [f"--rootdir={FOLDER}", f"--confcutdir={FOLDER}", "tests"]
        check.run_step("tests", TESTS_SHARE, pytest, summary_of_tests)
        if not args.checks:
            check.run_step("timings", TIMINGS_SHARE, ["timings.py"], summary_of_timings)
        check.run_bundle(args.checks)
    except KeyboardInterrupt:
        check.failed = True
        check.note("FAILED: it was stopped before the end")
    finally:
        print("", *check.summary, f"The logs and results.jsonl are in {check.out}.", sep="\n")
    return check.failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=FOLDER / "out", help="the folder for logs and results")
    parser.add_argument("--minutes", type=float, default=7.5, help="the time limit (default: 7.5)")
    parser.add_argument("--checks", action="store_true", help="run the tests and checks, and time nothing")
    parser.add_argument("--build-only", action="store_true", help="compile every kernel, which needs no GPU")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    try:
        needs.require(needs.RUNNER_NEEDS)
        if args.build_only:
            from autosparse.bundle.runner import build_only

            return build_only(FOLDER)
        with tempfile.TemporaryDirectory() as scratch:
            return check_gpu(args, Path(scratch))
    except (AutosparseError, OSError) as error:
        print(f"autosparse: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
