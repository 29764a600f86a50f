"""The `autosparse export` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autosparse import display
from autosparse.cli import options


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
    key: options.Key = None,
    columns: options.Columns = None,
    renumber: options.Renumber = False,
    header: options.Header = None,
    dense: options.Dense = False,
    bipartite: options.Bipartite = False,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Write the best kernel with its packed matrix, for `autosparse.load_kernel`."""
    from autosparse.api.request import KernelRequest
    from autosparse.api.tuning import load
    from autosparse.dispatch import choice
    from autosparse.matrix import io
    from autosparse.model import files
    from autosparse.records.outputs import output_file
    from autosparse.schedule.words import describe

    A = load(
        matrix, key=key, columns=columns, renumber=renumber, header=header, dense=dense, bipartite=bipartite
    )
    where = {"target": target, "threads": threads}
    request = KernelRequest.of(
        op, A, width=width, dtype=dtype, format=format, params=options.parameters(param), **where
    )
    config, origin = choice.choose(request.workload, request.pin, db)
    archive = request.export(config)
    with output_file(out, db, "wb", [io.expanded(matrix), files.own_file(), files.SHIPPED]) as file:
        file.write(archive)
    if json:
        display.print_json(
            {"file": str(out), "op": op, "origin": origin, "format": config.format, "config": dict(config)}
        )
    else:
        how = "the logged best" if origin == "measured" else f"{origin}: `autosparse tune` may find better"
        print(f"{display.printable(str(out))}: {describe(config)} ({how})")
