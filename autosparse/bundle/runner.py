"""Running a bundle's jobs on this machine's GPU."""

from __future__ import annotations

import json
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import geometric_mean
from typing import Self

from autosparse.backends.cuda import nvrtc
from autosparse.backends.cuda.bench import GpuBench
from autosparse.bundle import needs
from autosparse.bundle.contents import KERNELS, BundledJob, compile_into, jobs_in, load_built, manifest_of
from autosparse.errors import AutosparseError, InputError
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


def build_only(folder: Path) -> bool:
    """Compile all of a bundle's sources on all cores, and return whether any failed."""
    nvrtc.require()
    arch, sources = manifest_of(folder)["arch"], sorted((folder / KERNELS).glob("*.cu"))
    listed = {folder / KERNELS / f"{digest}.cu" for job in jobs_in(folder) for digest in job.sources}
    sources += sorted(listed.difference(sources))
    with tempfile.TemporaryDirectory() as built, ThreadPoolExecutor(allowed_threads()) as pool:
        errors = list(pool.map(lambda source: compile_into(Path(built), source, arch), sources))
    for source, error in zip(sources, errors, strict=True):
        if error:
            print(f"{source.name}: FAILED: {error}")
    print(f"{errors.count(None)} of {len(sources)} kernels compiled for {arch}.")
    return any(errors)


def gpu_for(folder: Path, target: str) -> Gpu:
    """Return the target's GPU, which must have the architecture that the bundle was made for."""
    gpu, arch = device_for(target), manifest_of(folder)["arch"]
    if not isinstance(gpu, Gpu):
        raise InputError(f"a bundle runs on a GPU, and {target} is not one")
    if gpu.arch != arch:
        raise InputError(
            f"this bundle is for {arch}, and {target} is {gpu.arch}: make one with --arch {gpu.arch}"
        )
    return gpu


def _require_results_file(path: Path) -> None:
    """Refuse to add results to a file that holds anything else, such as a log."""
    header = json.dumps(RESULTS_HEADER).encode()
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(header)) not in (b"", header):
                raise InputError(f"{path} is not a results file: give another with --out")


class BundleRun(ProgressListener):
    """One run of a bundle. Its compiler threads, worker and results file are open inside a `with` block."""

    def __init__(self, folder: Path, target: str, deadline: float, out: Path) -> None:
        """`deadline` is a time of `time.monotonic`."""
        self._folder, self._deadline, self._out_path = folder, deadline, out
        _require_results_file(out)
        self._jobs = list(jobs_in(folder))
        if any(job.call["dtype"] == "bfloat16" for job in self._jobs):
            needs.require({"ml_dtypes": "ml-dtypes"})
        nvrtc.require()
        self._gpu = gpu_for(folder, target)
        self._statuses: Counter[str] = Counter()
        self._gains: dict[str, list[float]] = defaultdict(list)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._out = stack.enter_context(self._out_path.open("a"))
            self._built = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._compilers = ThreadPoolExecutor(allowed_threads())
            stack.callback(self._compilers.shutdown, cancel_futures=True)
            self._worker = stack.enter_context(Worker("autosparse.backends.cuda.bench", 3 * _PATIENCE))
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    @property
    def failed(self) -> bool:
        return bool(self._statuses.keys() - {"ok"})

    def run(self, *, only_checks: bool) -> None:
        """Run the jobs in turn. Later jobs' kernels compile while earlier ones are measured."""
        jobs = self._jobs
        self._write(RESULTS_HEADER)
        digests = dict.fromkeys(digest for job in jobs for digest in job.sources)
        builds = {digest: self._compilers.submit(self._compile, digest) for digest in digests}
        print(f"{len(jobs)} jobs and {len(builds)} kernels on {self._gpu.name}", flush=True)
        for done, job in enumerate(jobs):
            pending = wait([builds[digest] for digest in job.sources], max(self._seconds_left, 0)).not_done
            if pending or self._seconds_left <= 0:
                print(f"The time is up, with {len(jobs) - done} jobs left: give more --minutes.")
                self._statuses["left for lack of time"] += sum(len(job.candidates) for job in jobs[done:])
                break
            share = _weight(job) / (sum(map(_weight, jobs[done:])) or 1)
            self._run(job, self._seconds_left * share if job.timed and not only_checks else None)

    def summary(self) -> list[str]:
        """Return a line for each call that was timed beside cuSPARSE, and one that counts the outcomes."""
        lines = [
            f"{call}: {geometric_mean(gains):.2f}x cuSPARSE, over {len(gains)} matrices"
            for call, gains in self._gains.items()
        ]
        outcomes = ", ".join(f"{count} {status}" for status, count in self._statuses.items())
        return [*lines, f"Kernels: {outcomes or 'none'}"]

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _write(self, event: Event) -> None:
        print(json.dumps(event), file=self._out, flush=True)

    def _compile(self, digest: str) -> None:
        compile_into(self._built, self._folder / KERNELS / f"{digest}.cu", self._gpu.arch)

    def _run(self, job: BundledJob, seconds: float | None) -> None:
        """Run one job. With no `seconds` to time it in, it is only checked."""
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
        journal = Journal(self._write, workload, manifest_of(self._folder)["generator"])
        journal.add_workload(job.name)
        trials = Trials(self._worker, journal, _Listed(job.candidates), job.default, job.standing, self)
        trials.run(bench, limits)
        if not (times := trials.runoff):
            return
        winner = next(iter(times))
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
    """Return a job's share of the time. A generated matrix is likely to be large, and has yet to be made."""
    if not job.timed:
        return 0
    return 4 if job.matrix.startswith(PREFIX) else 1


def _call_of(workload: Workload) -> str:
    signature = workload.signature
    return call_name(signature.op.name, signature.params, signature.width, signature.dtype.name)
