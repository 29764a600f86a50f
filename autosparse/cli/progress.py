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
    print(f"autosparse: {display.printable(' '.join(message.split()))}", file=sys.stderr)


def status_of(error: Exception) -> int:
    return 2 if isinstance(error, ValueError | TypeError) else 1


class Tally:
    def __init__(self, tasks: int, *, json: bool) -> None:
        self.results: list[dict[str, Any]] = []
        self._tasks, self._json, self._failures, self._said = tasks, json, list[int](), set[str]()

    def add(self, report: TaskResult) -> None:
        if report.outcome:
            self.results.append(report.outcome.to_json() | {"matrix": report.name})
            if not self._json:
                _show(report.name, report.outcome, with_device=report.task.target == "all")
        elif report.error:
            self._failures.append(status_of(report.error))
            message, source = str(report.error), report.task.source.removeprefix("./")
            message = (
                message if self._tasks == 1 or message.startswith(source) else f"{report.task}: {message}"
            )
            if message not in self._said:  # a bad file fails each of its tasks
                self._said.add(message)
                say(message)

    def close(self) -> int:
        """The exit status."""
        if self._failures and self._tasks > 1:
            say(f"{len(self._failures)} of {len(self._failures) + len(self.results)} workloads failed.")
        return max(self._failures, default=0)


@contextmanager
def watch(name: str, limits: Limits) -> Iterator[ProgressListener]:
    with (bar := _Bar(name, limits)).progress:
        yield bar


class _Bar(ProgressListener):
    """A bar on a terminal, and elsewhere a line for each improvement."""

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
        self._count, speedup = self._count + 1, 1 / result.ratio if result.ratio else 0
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


def _show(name: str, outcome: Outcome, *, with_device: bool) -> None:
    from autosparse.schedule.words import describe

    record, calls = outcome.record, outcome.calls_to_repay
    peers = {"default": "the default", "scipy": "SciPy", "cusparse": "cuSPARSE"}
    gains = ", ".join(
        f"{display.times(record.speedup(p))} {peers[p]}" for p in peers if p in record.baselines
    )
    failed = f" ({outcome.failures} failed)" if outcome.failures else ""
    repaid = f"repaid after {calls:,} calls" if calls else "nothing beat the default"
    run = f"{outcome.trials} trial{'s' * (outcome.trials != 1)}{failed} in {outcome.seconds:.1f} s, {repaid}"
    rows = [
        ("winner", describe(record.config)),
        ("speed", f"{display.duration(record.seconds)} a call: {gains}"),
        ("tuning", run if outcome.seconds else "already in the log; --again tunes it further"),
    ]
    print(
        display.table(rows, title=f"{name}: {record.call}{f' on {record.device}' * with_device}"), flush=True
    )
