"""The command line. Commands import what they need only when they run, so that help appears at once."""

import gc
import sys

import typer

from autosparse.cli import db
from autosparse.cli.best import best
from autosparse.cli.export import export
from autosparse.cli.inspect import inspect
from autosparse.cli.progress import say, status_of
from autosparse.cli.report import report
from autosparse.cli.train import train
from autosparse.cli.tune import tune
from autosparse.errors import AutosparseError

app = typer.Typer(
    help="Find the fastest sparse format and schedule for your matrix and machine.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (inspect, tune, best, report, export, train):
    app.command()(command)
app.add_typer(db.app, name="db")


def main() -> None:
    gc.set_threshold(100_000)  # collecting among freshly imported modules is a fifth of the start-up
    status = run(sys.argv[1:] or ["--help"])
    gc.freeze()  # the collection at exit would take as long again
    sys.exit(status)


def run(arguments: list[str]) -> int:
    """Run a command, and return its exit status.

    That is 2 for bad input, 1 for any other failure and 130 for Ctrl-C. Each comes with a one-line message.
    """
    try:
        return app(arguments, prog_name="autosparse", standalone_mode=False) or 0
    except typer.TyperException as error:
        say(error.format_message())
        return 2
    except AutosparseError as error:
        say(str(error))
        return status_of(error)
