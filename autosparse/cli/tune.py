"""`autosparse tune`"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from autosparse.cli import options, output
from autosparse.cli.bundle import write_bundle
from autosparse.errors import InputError

if TYPE_CHECKING:
    from autosparse.knobs import Config
    from autosparse.measure.result import Result
    from autosparse.schedule.pin import Pin
    from autosparse.search.limits import Limits
    from autosparse.search.tuner import Listener, Outcome
    from autosparse.workload import Workload


def tune(
    matrices: Annotated[list[str], Argument(metavar="MATRIX...", help=options.MATRIX_HELP)],
    op: Annotated[str, Option(help=options.OP_HELP)] = "spmm",
    width: options.Width = None,
    budget: Annotated[float | None, Option(help="Seconds for each matrix. Default: 20.")] = None,
    trials: Annotated[int | None, Option(help="Stop after this many new measurements.")] = None,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    dtype: options.Dtype = None,
    format: options.Format = None,
    param: options.Param = None,
    space: Annotated[str | None, Option(metavar="FILE", help="Your own search space, in TOML.")] = None,
    seed: Annotated[int, Option(help="Seeds the search and the test values.")] = 0,
    bundle: Annotated[
        Path | None,
        Option(metavar="DIR", help="Measure nothing: write candidates for a GPU on another machine."),
    ] = None,
    arch: Annotated[str | None, Option(help="That GPU's architecture, such as sm_90.")] = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Measure candidates for each matrix, log them, and show the winner."""
    from autosparse.device import Gpu
    from autosparse.search.launch import start_worker
    from autosparse.search.limits import Limits

    limits = Limits(time.monotonic(), budget, trials)
    params = options.parameters(param)
    where: dict[str, Any] = {
        "width": width,
        "target": target,
        "threads": threads,
        "dtype": dtype,
        "format": format,
    }
    if bundle or arch:
        if not (bundle and arch) or target != "cuda" or budget:
            raise InputError(
                "a bundle takes --bundle, --arch and --target cuda together, and --trials but no --budget"
            )
        where["target"] = Gpu.any_of(arch)
        jobs = partial(_job, op=op, params=params, **where)
        write_bundle(bundle, arch, matrices, jobs, trials, json=json, db=db, space=space, seed=seed)
        return
    results = []
    try:
        with start_worker() as worker:
            from autosparse.io import require_readable

            for matrix in matrices:
                require_readable(matrix)
            for matrix in matrices:
                name, workload, pin = _job(matrix, op, params=params, **where)
                from autosparse.search.tuner import Tuner  # after the input is checked: it takes seconds

                tuner = Tuner(workload, pin, name=name, db=db, space=space, seed=seed)
                with _progress(name, limits) as listener:
                    outcome = tuner.run(worker, limits, listener)
                results.append(outcome.to_json() | {"matrix": name})
                if not json:
                    _show(name, outcome)
                limits = Limits(time.monotonic(), budget, trials)
    except KeyboardInterrupt:
        print(
            "autosparse: stopped. Finished trials are logged, and the same command goes on.", file=sys.stderr
        )
        raise Exit(130) from None
    finally:
        if json and results:
            output.print_json(results)


def _job(matrix: str, op: str, **arguments: Any) -> tuple[str, Workload, Pin]:
    """Tuning needs only the pattern, so the values are let go."""
    from autosparse.api import load
    from autosparse.job import Job

    job = Job.of(op, load(matrix), **arguments)
    return job.tensor.name, job.workload, job.pin


@contextmanager
def _progress(name: str, limits: Limits) -> Iterator[Listener]:
    """A bar on a terminal, and elsewhere a line for each improvement."""
    from rich.progress import BarColumn, Progress, TextColumn

    console = output.console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[state]}")
    # It is drawn only between trials: a thread that redraws it would disturb the timings.
    bar = Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    )
    task = bar.add_task(output.printable(name), total=1, state="starting")
    count, best = 0, 0.0

    def listener(config: Config, result: Result) -> None:
        nonlocal count, best
        count, speedup = count + 1, 1 / result.ratio if result.ratio else 0
        if result.status != "ok":
            console.print(
                f"trial {count} ({config.format}) failed: {result.status}, {result.detail}", soft_wrap=True
            )
        elif speedup > best and not console.is_terminal:
            console.print(f"trial {count} ({config.format}): {speedup:.2f}x the default")
        best = max(best, speedup)
        state = f"{count} trials, best {best:.2f}x the default"
        bar.update(task, completed=limits.progress(count), state=state, refresh=True)

    with bar:
        yield listener


def _show(name: str, outcome: Outcome) -> None:
    from autosparse.schedule.words import call_name, describe

    record, calls = outcome.record, outcome.calls_to_repay
    peers = {"default": "the default", "scipy": "SciPy", "cusparse": "cuSPARSE"}
    gains = ", ".join(
        f"{output.times(record.speedup(peer))} {peers[peer]}" for peer in peers if peer in record.baselines
    )
    failed = f" ({outcome.failures} failed)" if outcome.failures else ""
    repaid = f"repaid after {calls:,} calls" if calls else "nothing beat the default"
    rows = [
        ("winner", describe(record.config)),
        ("speed", f"{output.duration(record.seconds)} a call: {gains}"),
        ("tuning", f"{outcome.trials} trials{failed} in {outcome.seconds:.1f} s, {repaid}"),
    ]
    output.print_table(
        rows, title=f"{name}: {call_name(record.op, record.params, record.width, record.dtype)}"
    )
