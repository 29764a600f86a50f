"""The `autosparse best` command."""

from typing import Annotated, Any

from typer import Argument, Option

from autosparse import display
from autosparse.cli import options
from autosparse.cli.progress import say
from autosparse.errors import InputError

_ANYWHERE = {"device": "any", "threads": None}


def best(
    matrix: Annotated[str | None, Argument(help=options.MATRIX_HELP)] = None,
    op: options.Op = None,
    width: options.Width = None,
    dtype: Annotated[str | None, Option(help="Such as float32, float64 or bfloat16.")] = None,
    format: options.Format = None,
    param: options.Param = None,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    name: options.Name = None,
    device: options.Device = None,
    where: options.Where = None,
    trials: Annotated[bool, Option("--trials", help="List every trial, and not only the best.")] = False,
    failures: Annotated[bool, Option("--failures", help="List the trials that failed.")] = False,
    source: Annotated[bool, Option("--source", help="Print the winner's generated code.")] = False,
    key: options.Key = None,
    columns: options.Columns = None,
    renumber: options.Renumber = False,
    header: options.Header = None,
    dense: options.Dense = False,
    db: options.Db = None,
    json: options.Json = False,
    csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Show the best logged configs: a matrix's on this machine, or all in the log."""
    from autosparse.api import queries as querying
    from autosparse.api.tuning import load
    from autosparse.records.connection import display_name
    from autosparse.records.location import exists, locate
    from autosparse.records.record import Listing

    if (csv and json) or (source and (csv or trials or failures)):
        raise InputError("--csv does not go with --json, nor --source with --csv, --trials or --failures")
    A = None
    if matrix is not None:
        A = load(matrix, key=key, columns=columns, renumber=renumber, header=header, dense=dense)
    filters: dict[str, Any] = {"op": op, "width": width, "dtype": dtype, "format": format, "target": target}
    filters |= {"threads": threads, "name": name, "device": device, "where": where or (), "db": db}
    filters = options.parameters(param) | filters
    found: Listing[Any]
    if trials or failures:
        found = querying.trials(A, failed=failures, **filters)
    else:
        found = querying.query(A, **filters)
    if source:
        if len(found) != 1:
            raise InputError(f"--source needs one record, and {len(found)} match: see them without it")
        code = querying.source(found[0], db=db)
        if json:
            display.print_json([found[0].to_json() | {"source": code}])
        else:
            print(code)
    elif json:
        display.print_json(found.to_json())
    elif csv:
        print(found.to_csv(), end="")
    elif found:
        print(found)
    elif not exists(locate(db)):
        say(f"there is no log at {display_name(db)}, and so no record.")
    else:
        elsewhere = A is not None and not failures and querying.query(A, **filters | _ANYWHERE)
        hint = " Some do for other devices or thread counts: add --device any." if elsewhere else ""
        say(f"no {'failure' if failures else 'record'} in {display_name(db)} matches.{hint}")
