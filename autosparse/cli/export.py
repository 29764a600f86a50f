"""`autosparse export`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autosparse.cli import options, output


def export(
    matrix: Annotated[str, Argument(help=options.MATRIX_HELP)],
    out: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write.")],
    op: Annotated[str, Option(help=options.OP_HELP)] = "spmm",
    width: options.Width = None,
    dtype: options.Dtype = None,
    format: options.Format = None,
    param: options.Param = None,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Write the best kernel with its packed matrix, for `autosparse.load_kernel`."""
    from autosparse import dispatch, exporting
    from autosparse.api import load
    from autosparse.job import Job
    from autosparse.schedule.words import describe

    where = {"target": target, "threads": threads}
    job = Job.of(
        op, load(matrix), width=width, dtype=dtype, format=format, params=options.parameters(param), **where
    )
    config, origin = dispatch.choose(job.workload, job.pin, db)
    exporting.export(job, config, out)
    if json:
        output.print_json(
            {"file": str(out), "op": op, "origin": origin, "format": config.format, "config": dict(config)}
        )
    else:
        how = "the logged best" if origin == "measured" else "not tuned: run `autosparse tune` first"
        print(f"{output.printable(str(out))}: {describe(config)} ({how})")
