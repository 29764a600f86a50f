"""The `autosparse report` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from autosparse import display
from autosparse.cli import options
from autosparse.errors import InputError


def report(
    out: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path(
        "report.html"
    ),
    op: options.Op = None,
    format: Annotated[str | None, Option(help="Only the workloads that this format wins.")] = None,
    name: options.Name = None,
    device: options.Device = None,
    where: options.Where = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Write a page of what tuning found, which works offline."""
    from autosparse.api.queries import selection
    from autosparse.records.connection import display_name
    from autosparse.records.outputs import output_file
    from autosparse.report import page

    html, count = page(db, selection(op=op, format=format, name=name, device=device, where=where or ()))
    if not count:
        raise InputError(f"no record in {display_name(db)} matches: run `autosparse tune` first")
    with output_file(out, db) as file:
        file.write(html)
    if json:
        display.print_json({"file": str(out), "workloads": count})
    else:
        print(display.printable(f"{out}: {count} workloads"))
