"""The `autosparse train` command."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from autosparse import display
from autosparse.cli import options
from autosparse.errors import InputError


def train(
    out: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Default: $AUTOSPARSE_MODEL, or model.ubj in your data folder.",
        ),
    ] = None,
    fresh: Annotated[
        bool, Option("--fresh", help="Learn from this log alone, without the shipped trees.")
    ] = False,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Rebuild the cost model from a log. Predictions and searches use it from then on."""
    from autosparse.model import files
    from autosparse.model.cost import CostModel
    from autosparse.records.connection import display_name
    from autosparse.records.histories import all_histories
    from autosparse.records.outputs import output_file

    histories = list(all_histories(db).values())
    start = CostModel() if fresh else files.shipped()
    if (model := start.trained_on(histories)) is start:
        raise InputError(f"{display_name(db)} has no trials to learn from: run `autosparse tune` first")
    if (path := out or files.own_file()) != out:
        with suppress(OSError):  # writing the file will say why
            path.parent.mkdir(parents=True, exist_ok=True)
    with output_file(path, db, "wb", inputs=[files.SHIPPED]) as file:
        file.write(model.to_bytes())
    trials, devices = sum(len(h.ratios) for h in histories), sorted({h.case.device for h in histories})
    if json:
        display.print_json(
            {"file": str(path), "workloads": len(histories), "trials": trials, "devices": devices}
        )
        return
    in_use = "It is now in use" if path == files.own_file() else "Set AUTOSPARSE_MODEL to that path to use it"
    print(
        display.printable(f"Learnt from {trials:,} trials of {len(histories):,} workloads: {path}. {in_use}.")
    )
    if fresh:
        kinds = (
            ", ".join(sorted({seen.kind for seen in model.seen}))
            or "nothing, as no workload has enough trials"
        )
        print(
            display.printable(f"It predicts {kinds}. Without --fresh it keeps the shipped model's operators.")
        )
