"""What `autosparse tune` prints as it goes."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from autosparse import display
from autosparse.measure.result import ProgressListener
from autosparse.search.outcome import Outcome

if TYPE_CHECKING:
    from autosparse.batch.running import TaskResult
    from autosparse.knobs import Config
    from autosparse.measure.limits import Limits
    from autosparse.measure.result import Result


def say(message: str) -> None:
    """Print a message as one line on standard error."""
    print(f"autosparse: {display.printable(' '.join(message.split()))}", file=sys.stderr)


def status_of(error: Exception) -> int:
    """Return the exit status for an error: 2 for bad input, and otherwise 1."""
    return 2 if isinstance(error, ValueError | TypeError) else 1


class ResultPrinter:
    """A printer shows each task's result as it arrives, and counts the failures."""

    def __init__(self, tasks: int, *, json: bool) -> None:
        self.results: list[dict[str, Any]] = []
        self._tasks, self._json = tasks, json
        self._failures: list[int] = []  # their exit statuses
        self._printed: set[str] = set()

    def add(self, result: TaskResult) -> None:
        if result.outcome:
            self.results.append(result.outcome.to_json() | {"matrix": result.name})
            if not self._json:
                _print_outcome(result.name, result.outcome, with_device=result.task.target == "all")
        elif result.error:
            self._failures.append(status_of(result.error))
            message, source = str(result.error), result.task.source.removeprefix("./")
            if self._tasks > 1 and not message.startswith(source):
                message = f"{result.task}: {message}"
            if message not in self._printed:  # a bad file fails each of its tasks
                self._printed.add(message)
                say(message)

    def close(self) -> int:
        """Print how many tasks failed, and return the exit status."""
        if self._failures and self._tasks > 1:
            say(f"{len(self._failures)} of {len(self._failures) + len(self.results)} workloads failed.")
        return max(self._failures, default=0)


@contextmanager
def watch(name: str, limits: Limits) -> Iterator[ProgressListener]:
    """Show one search's progress while the block runs."""
    with (bar := _Bar(name, limits)).progress:
        yield bar


class _Bar(ProgressListener):
    """A listener that draws a bar on a terminal, and elsewhere prints a line for each improvement."""

    def __init__(self, name: str, limits: Limits) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._limits, self._count, self._best = limits, 0, 0.0
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[state]}"),
        )
        # It is drawn only between trials: a thread that redraws it would disturb the timings.
        self.progress = Progress(
            *columns,
            console=self._console,
            transient=True,
            auto_refresh=False,
            disable=not self._console.is_terminal,
        )
        self._task = self.progress.add_task(display.printable(name), total=1, state="starting")

    def waiting(self) -> None:
        self._console.print("waiting for another run, which is measuring on these cores or this GPU")

    def logged(self, config: Config, result: Result) -> None:
        self._count += 1
        speedup = 1 / result.ratio if result.ratio else 0
        trial = f"trial {self._count} ({config.format})"
        if result.status != "ok":
            self._console.print(f"{trial} failed: {result.status}, {result.detail}", soft_wrap=True)
        elif speedup > self._best and not self._console.is_terminal:
            self._console.print(f"{trial}: {speedup:.2f}x the default")
        self._best = max(self._best, speedup)
        state = f"{self._count} trials, best {self._best:.2f}x the default"
        self.progress.update(
            self._task, completed=self._limits.progress(self._count), state=state, refresh=True
        )


def _print_outcome(name: str, outcome: Outcome, *, with_device: bool) -> None:
    from autosparse.schedule.words import BASELINES, describe

    record, calls = outcome.record, outcome.calls_to_repay
    gains = ", ".join(
        f"{display.times(record.speedup(key))} {words}"
        for key, words in BASELINES.items()
        if key in record.baselines
    )
    repaid = _repayment({words: calls[key] for key, words in BASELINES.items() if key in calls})
    failed = f" ({outcome.failures} failed)" if outcome.failures else ""
    trials = "1 trial" if outcome.trials == 1 else f"{outcome.trials} trials"
    run = f"{trials}{failed} in {outcome.seconds:.1f} s, {repaid}"
    rows = [
        ("winner", describe(record.config)),
        ("speed", f"{display.duration(record.seconds)} a call: {gains}"),
        ("tuning", run if outcome.seconds else "already in the log; --again tunes it further"),
    ]
    title = f"{name}: {record.call}"
    if with_device:
        title += f" on {record.device}"
    print(display.table(rows, title=title), flush=True)


def _repayment(calls: dict[str, int | None]) -> str:
    """Return when tuning is repaid over each baseline, where None is never.

    >>> _repayment({"the default": None, "SciPy": 1854})
    'repaid after 1,854 calls over SciPy, never over the default'
    >>> _repayment({"the default": None, "SciPy": None})
    'never repaid over the default or SciPy'
    """
    after = ", ".join(f"after {count:,} calls over {name}" for name, count in calls.items() if count)
    never = " or ".join(name for name, count in calls.items() if not count)
    if not after:
        return f"never repaid over {never}"
    return f"repaid {after}, never over {never}" if never else f"repaid {after}"
