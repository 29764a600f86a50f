"""The `autosparse best` command."""

from typing import Annotated, Any

from typer import Argument, Option

from autosparse import display
from autosparse.cli import options
from autosparse.cli.progress import say
from autosparse.errors import InputError

_ANYWHERE = {"device": "any", "threads": None}
_LISTED = 3  # near misses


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
    bipartite: options.Bipartite = False,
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
        A = load(
            matrix,
            key=key,
            columns=columns,
            renumber=renumber,
            header=header,
            dense=dense,
            bipartite=bipartite,
        )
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
        hint = "" if A is None or failures else _near_misses(A, filters)
        say(f"no {'failure' if failures else 'record'} in {display_name(db)} matches.{hint}")


def _near_misses(A: Any, filters: dict[str, Any]) -> str:
    """Return a sentence on the matrix's records that come closest to the filters, if it has any."""
    from autosparse.api.queries import query

    if query(A, **filters | _ANYWHERE):
        return " Some do for other devices or thread counts: add --device any."
    here = {name: filters[name] for name in ("db", "target", "threads", "device")}
    records = query(A, **here)
    if not records:
        is_elsewhere = query(A, db=filters["db"], device="any")
        return " The matrix has others for other devices or thread counts." if is_elsewhere else ""

    def differences(record: Any) -> list[bool]:
        return [filters[name] not in (None, getattr(record, name)) for name in ("op", "width", "dtype")]

    calls = [f"{record.call} ({record.format})" for record in sorted(records, key=differences)]
    more = f", and {len(calls) - _LISTED} more" if len(calls) > _LISTED else ""
    return f" The matrix has {', '.join(calls[:_LISTED])}{more}."
