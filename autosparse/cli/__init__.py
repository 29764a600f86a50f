"""The command line. Commands import what they need when they run, so that help comes at once."""

import gc
import sys

import typer

from autosparse.cli import db
from autosparse.cli.best import best
from autosparse.cli.export import export
from autosparse.cli.inspect import inspect
from autosparse.cli.tune import tune
from autosparse.errors import AutosparseError

app = typer.Typer(
    help="Find the fastest sparse format and schedule for your matrix and machine.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (inspect, tune, best, export):
    app.command()(command)
app.add_typer(db.app, name="db")


def main() -> None:
    """Exits 2 for bad input, 1 for any other failure and 130 for Ctrl-C, each with one line."""
    gc.set_threshold(100_000)  # collecting among freshly imported modules is a fifth of the start-up
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="autosparse", standalone_mode=False))
    except typer.TyperException as error:
        _fail(error.format_message(), 2)
    except AutosparseError as error:
        _fail(str(error), 2 if isinstance(error, ValueError | TypeError) else 1)
    finally:
        gc.freeze()  # and as much again at exit


def _fail(message: str, status: int) -> None:
    print(f"autosparse: {' '.join(message.split())}", file=sys.stderr)
    sys.exit(status)
