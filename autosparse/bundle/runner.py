"""Compile this bundle's kernels, check them, and time them on this machine's GPU.

Bring the results home with `autosparse db import FILE`. It exits with 1 if a kernel failed or was left.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import geometric_mean
from typing import TextIO, cast

from autosparse.backends.cuda import nvcc
from autosparse.backends.cuda.bench import GpuBench
from autosparse.bundle.contents import KERNELS, MANIFEST, BundledJob, jobs_in, load_built
from autosparse.errors import AutosparseError, DeviceError, InputError
from autosparse.hardware.devices import Gpu, device_for
from autosparse.hardware.threads import allowed_threads
from autosparse.knobs import Config
from autosparse.matrix.io.generators import PREFIX
from autosparse.measure.journal import RESULTS_HEADER, Event, Journal
from autosparse.measure.limits import Limits
from autosparse.measure.result import ProgressListener, Result
from autosparse.measure.trials import Trials
from autosparse.measure.worker import Worker, WorkerFailure
from autosparse.schedule.words import call_name, describe
from autosparse.schedule.workload import Workload

_PATIENCE = 60.0  # seconds, after which a kernel counts as hung


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=folder / "results.jsonl", help="the file to add results to"
    )
    parser.add_argument("--minutes", type=float, default=7.5, help="the time limit (default: 7.5)")
    parser.add_argument("--target", default="cuda", help="the GPU, such as cuda:1")
    parser.add_argument("--checks", action="store_true", help="check every kernel, and time none")
    args = parser.parse_args()
    try:
        with ExitStack() as stack:
            _require_results_file(args.out)
            runner = BundleRun(folder, args.target, time.monotonic() + 60 * args.minutes, stack)
            failed = runner.run(stack.enter_context(args.out.open("a")), only_checks=args.checks)
    except (AutosparseError, OSError) as error:
        print(f"autosparse: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    print(f"The results are in {args.out}.")
    sys.exit(failed)


def _require_results_file(path: Path) -> None:
    """Refuse to add results to a file that holds anything else, such as a log."""
    header = json.dumps(RESULTS_HEADER).encode()
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(header)) not in (b"", header):
                raise InputError(f"{path} is not a results file: give another with --out")


class BundleRun(ProgressListener):
    def __init__(self, folder: Path, target: str, deadline: float, stack: ExitStack) -> None:
        self._folder, self._deadline = folder, deadline
        self._manifest = json.loads((folder / MANIFEST).read_text())
        self._gpu, arch = cast(Gpu, device_for(target)), self._manifest["arch"]
        if (found := getattr(self._gpu, "arch", "the CPU")) != arch:
            raise InputError(
                f"this bundle is for {arch}, and {target} is {found}: make one with --arch {found}"
            )
        nvcc.find()
        self._built = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._compilers = ThreadPoolExecutor(allowed_threads())
        stack.callback(self._compilers.shutdown, cancel_futures=True)
        self._worker = stack.enter_context(Worker("autosparse.backends.cuda.bench", 3 * _PATIENCE))
        self._statuses: Counter[str] = Counter()
        self._gains: dict[str, list[float]] = defaultdict(list)

    def run(self, out: TextIO, *, only_checks: bool) -> bool:
        """Returns whether anything failed. Later jobs' kernels compile while earlier ones are measured."""
        self._out, jobs = out, list(jobs_in(self._folder))
        self._write(RESULTS_HEADER)
        digests = dict.fromkeys(digest for job in jobs for digest in job.sources)
        builds: dict[str, Future[None]] = {d: self._compilers.submit(self._compile, d) for d in digests}
        print(f"{len(jobs)} jobs and {len(builds)} kernels on {self._gpu.name}", flush=True)
        for done, job in enumerate(jobs):
            pending = wait([builds[digest] for digest in job.sources], max(self._seconds_left, 0)).not_done
            if pending or self._seconds_left <= 0:
                print(f"The time is up, with {len(jobs) - done} jobs left: give more --minutes.")
                self._statuses["left for lack of time"] += sum(len(job.candidates) for job in jobs[done:])
                break
            share = _weight(job) / (sum(map(_weight, jobs[done:])) or 1)
            self._run(job, self._seconds_left * share if job.timed and not only_checks else None)
        for call, gains in self._gains.items():
            print(f"{call}: {geometric_mean(gains):.2f}x cuSPARSE, over {len(gains)} matrices")
        print(
            "Kernels:", ", ".join(f"{count} {status}" for status, count in self._statuses.items()) or "none"
        )
        return bool(self._statuses.keys() - {"ok"})

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _write(self, event: Event) -> None:
        print(json.dumps(event), file=self._out, flush=True)

    def _compile(self, digest: str) -> None:
        try:
            source = (self._folder / KERNELS / f"{digest}.cu").read_text()
            (self._built / f"{digest}.so").write_bytes(nvcc.build(source, self._gpu.arch))
        except (DeviceError, OSError) as error:
            (self._built / f"{digest}.error").write_text(str(error))

    def _run(self, job: BundledJob, seconds: float | None) -> None:
        """With no `seconds` to time it in, it is only checked."""
        started, self._title = time.monotonic(), f"{job.name}: {job.call['op']}"
        try:
            workload = job.workload(self._folder, self._gpu)
            self._title = f"{job.name}: {_call_of(workload)}"
            bench = partial(GpuBench, workload, job.default, job.seed, partial(load_built, self._built))
            if seconds is not None:
                self._time(job, workload, bench, Limits(started, seconds, None))
                return
            self._worker.host(bench)
            for config in job.candidates:
                self.logged(config, self._worker.attempt("check_only", config, timeout=_PATIENCE))
        except (WorkerFailure, AutosparseError, ImportError) as failure:
            self._statuses[getattr(failure.__cause__ or failure, "status", "error")] += 1
            print(f"{self._title}: FAILED: {failure}", flush=True)

    def _time(
        self, job: BundledJob, workload: Workload, bench: Callable[[], GpuBench], limits: Limits
    ) -> None:
        journal = Journal(self._write, workload, self._manifest["generator"])
        journal.add_workload(job.name)
        trials = Trials(self._worker, journal, _Listed(job.candidates), job.default, job.standing, self)
        trials.run(bench, limits)
        if not (times := trials.runoff):
            return
        winner = min(times, key=times.__getitem__)
        gains = {name: seconds / times[winner] for name, seconds in trials.baselines.items()}
        if "cusparse" in gains:
            self._gains[_call_of(workload)].append(gains["cusparse"])
        speed = ", ".join(f"{gain:.2f}x {name}" for name, gain in gains.items())
        tried = f"{times[winner] * 1e6:.1f} us of {len(trials.results)} tried"
        print(f"{self._title}: {tried}, {speed}: {describe(winner)}", flush=True)

    def logged(self, config: Config, result: Result) -> None:
        self._statuses[result.status] += 1
        if result.status != "ok":
            print(f"{self._title}: FAILED ({result.status}): {config}: {result.detail}", flush=True)


class _Listed:
    """The `Candidates` that a search chose beforehand."""

    expects_gain = True

    def __init__(self, configs: list[Config]) -> None:
        self._waiting = iter(configs)
        self.ratios: dict[Config, float | None] = {}

    def admits(self, config: Config) -> bool:
        return True

    def ask_for(self, count: int) -> list[Config]:
        return list(islice((config for config in self._waiting if config not in self.ratios), count))

    def tell(self, config: Config, ratio: float | None) -> None:
        self.ratios[config] = ratio


def _weight(job: BundledJob) -> int:
    """A generated matrix is likely to be large, and has yet to be made."""
    return job.timed * (4 if job.matrix.startswith(PREFIX) else 1)


def _call_of(workload: Workload) -> str:
    signature = workload.signature
    return call_name(signature.op.name, signature.params, signature.width, signature.dtype.name)
