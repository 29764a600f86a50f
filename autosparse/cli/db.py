"""The `autosparse db` commands."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from autosparse import display
from autosparse.cli import options
from autosparse.cli.progress import say
from autosparse.errors import InputError

app = Typer(help="Merge, export, import and prune logs.", no_args_is_help=True)


@app.command()
def merge(
    sources: Annotated[list[str], Argument(metavar="LOG...", help="Paths or URLs, which are only read.")],
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Add other logs to this one. Merging twice adds nothing."""
    from autosparse.records import maintenance

    _print_counts("Added", sum((maintenance.merge(source, db) for source in sources), Counter()), json)


@app.command()
def export(
    out: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The JSON lines to write.")],
    op: options.Op = None,
    name: options.Name = None,
    device: options.Device = None,
    where: options.Where = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Write the log, or a part of it, as a file that `db import` reads."""
    from autosparse.api.queries import selection
    from autosparse.records import maintenance
    from autosparse.records.outputs import output_file

    chosen = selection(op=op, name=name, device=device, where=where or ())
    with output_file(out, db) as file:
        written = maintenance.export(db, chosen, file)
    _print_counts("Exported", written, json)


@app.command("import")
def import_results(
    file: Annotated[Path, Argument(help="What `db export` or a bundle wrote.")],
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Add a file of results to the log. Adding them twice adds nothing."""
    from autosparse.records.importing import import_results

    added, cut_off = import_results(db, file)
    if cut_off:
        say("the last line is cut off, and was left out.")
    _print_counts("Added", added, json)


@app.command()
def prune(
    keep: Annotated[
        int | None, Option(min=0, help="Keep this many of each workload's fastest trials.")
    ] = None,
    drop: Annotated[bool, Option("--drop", help="Delete the chosen workloads, with their winners.")] = False,
    older_than: Annotated[
        float | None, Option(min=0, metavar="DAYS", help="Only those not measured since.")
    ] = None,
    op: options.Op = None,
    name: options.Name = None,
    device: options.Device = None,
    where: options.Where = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Count, and delete nothing.")] = False,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Delete slow trials, which changes no winner, or whole workloads."""
    from autosparse.api.queries import selection
    from autosparse.records import maintenance

    if drop == (keep is not None):
        raise InputError("give either --keep N, to delete slow trials, or --drop, to delete whole workloads")
    chosen = selection(op=op, name=name, device=device, where=where or ())
    if drop and not (op or name or chosen.device or where or older_than is not None):
        raise InputError("--drop needs a filter, such as --device or --older-than; --name '*' chooses all")
    _print_counts(
        "Would delete" if dry_run else "Deleted",
        maintenance.prune(db, chosen, keep, older_than, dry_run),
        json,
    )


def _print_counts(verb: str, events: Counter[str], json: bool) -> None:
    counts = {f"{kind}s": events[kind] for kind in ("workload", "trial", "runoff")}
    if json:
        display.print_json(counts)
    else:
        print(verb, "{workloads:,} workloads, {trials:,} trials and {runoffs:,} run-offs.".format_map(counts))
