"""The `autosparse tune` command."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from autosparse import display
from autosparse.cli import options, progress
from autosparse.cli.bundle import write_bundle
from autosparse.errors import InputError

if TYPE_CHECKING:
    from autosparse.batch.running import TaskResult
    from autosparse.batch.tasks import Task


def tune(
    matrices: Annotated[
        list[str],
        Argument(metavar="MATRIX...", help=f"{options.MATRIX_HELP} Or a folder, a glob or a .toml job."),
    ],
    op: Annotated[str | None, Option(help=f"{options.OP_HELP} Default: spmm.")] = None,
    width: options.Width = None,
    budget: Annotated[float | None, Option(help="The most seconds for each workload. Default: 20.")] = None,
    trials: Annotated[int | None, Option(help="Stop after this many measurements.")] = None,
    target: Annotated[
        str | None, Option(help=f"{options.TARGET_HELP} Or all, for every kind of device.")
    ] = None,
    threads: options.Threads = None,
    dtype: options.Dtype = None,
    format: options.Format = None,
    param: options.Param = None,
    space: Annotated[str | None, Option(metavar="FILE", help="Your own search space, in TOML.")] = None,
    seed: Annotated[int | None, Option(min=0, help="Seeds the search and the test values.")] = None,
    sampler: Annotated[
        str | None, Option(help="model (the default), or Optuna's plain tpe or random.")
    ] = None,
    again: Annotated[
        bool | None,
        Option("--again/--missing", help="Tune finished workloads further, or skip them. A job skips them."),
    ] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Measure on this Dask cluster.")] = None,
    wait: Annotated[float, Option(min=0, help="Seconds to wait for a cluster's workers.")] = 60,
    bundle: Annotated[
        Path | None,
        Option(metavar="DIR", help="Measure nothing: write candidates for a GPU on another machine."),
    ] = None,
    arch: Annotated[str | None, Option(help="That GPU's architecture, such as sm_90.")] = None,
    key: options.Key = None,
    columns: options.Columns = None,
    renumber: options.Renumber = False,
    header: options.Header = None,
    dense: options.Dense = False,
    bipartite: options.Bipartite = False,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Measure candidates for each matrix, log them, and show the winner."""
    started = time.monotonic()
    call = {"op": op, "width": width, "target": target, "threads": threads, "dtype": dtype, "format": format}
    search = {
        "budget": budget,
        "trials": trials,
        "space": space,
        "seed": seed,
        "sampler": sampler,
        "again": again,
    }
    reading = options.reading(key, columns, renumber, header, dense, bipartite)
    given = call | search | {"params": param and options.parameters(param), "reading": reading}
    tasks = _tasks(
        matrices, {name: value for name, value in given.items() if value is not None}, bool(scheduler)
    )
    if bundle or arch:
        if not (bundle and arch) or scheduler or any(task.target != "cuda" or task.budget for task in tasks):
            raise InputError(
                "a bundle takes --bundle, --arch and --target cuda together, and --trials but no --budget"
            )
        write_bundle(bundle, arch, tasks, db, json=json)
        return
    printer = progress.ResultPrinter(len(tasks), json=json)
    try:
        results = _on_cluster(tasks, db, scheduler, wait) if scheduler else _here(tasks, db, started)
        with closing(results):  # type: ignore[type-var]
            for result in results:
                printer.add(result)
    except KeyboardInterrupt:
        progress.say("stopped. Finished trials are logged, and the same command goes on.")
        raise Exit(130) from None
    finally:
        if json and printer.results:
            display.print_json(printer.results)
    raise Exit(printer.close())


def _tasks(matrices: list[str], given: dict[str, Any], on_cluster: bool) -> list[Task]:
    """Expand the arguments into tasks.

    By default, a matrix that is named on its own is tuned further, and a job does only what is missing.
    """
    from autosparse.batch.job_file import read_job
    from autosparse.batch.tasks import Task, is_collection, sources_in
    from autosparse.matrix import io

    tasks = []
    for matrix in matrices:
        if matrix.lower().endswith(".toml"):
            tasks += read_job(io.expanded(matrix), given)
        else:
            fields: dict[str, Any] = {"again": not on_cluster and not is_collection(matrix), **given}
            tasks += [Task(source, **fields) for source in sources_in(matrix)]
    return list({repr(task): task for task in tasks}.values())


def _here(tasks: list[Task], db: str | None, started: float) -> Iterator[TaskResult]:
    from autosparse.search.runner import LocalRunner

    with LocalRunner() as runner:
        from autosparse.batch.running import run_here

        yield from run_here(tasks, runner, db, progress.watch, started)


def _on_cluster(tasks: list[Task], db: str | None, scheduler: str, wait: float) -> Iterator[TaskResult]:
    try:
        from autosparse.batch.cluster import run_on_cluster
    except ModuleNotFoundError as error:
        raise InputError(f"--scheduler needs {error.name}: install autosparse[cluster]") from None
    yield from run_on_cluster(tasks, scheduler, db, wait, progress.say)
