"""`autosparse db`"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Typer

from autosparse.cli import options, output

app = Typer(help="Work on the log.", no_args_is_help=True)


@app.command("import")
def import_results(
    file: Annotated[Path, Argument(help="The results that a bundle wrote.")],
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Add a bundle's results to the log. Adding them twice adds nothing."""
    from autosparse.records.importing import import_results

    added, cut_off = import_results(db, file)
    counts = {f"{kind}s": added[kind] for kind in ("workload", "trial", "runoff")}
    if cut_off:
        print("autosparse: the last line is cut off, and was left out.", file=sys.stderr)
    if json:
        output.print_json(counts)
    else:
        print("Added {workloads} workloads, {trials} trials and {runoffs} run-offs.".format_map(counts))
