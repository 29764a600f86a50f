"""The geometry of the report's charts, which page.html draws."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from autosparse import display
from autosparse.matrix.integers import ceil_div

SHADES = 8
_MOST_DOTS = 150


@dataclass(frozen=True)
class LogScale:
    """A logarithmic axis, which maps 10**`low` to the position `start` and 10**`high` to `stop`."""

    low: float
    high: float
    start: float
    stop: float

    @classmethod
    def over(cls, values: Iterable[float], start: float, stop: float, *, whole: bool = False) -> LogScale:
        """Return a scale that covers the values. With `whole`, it ends at powers of ten."""
        logs = [math.log10(value) for value in values] or [0]
        low, high = min(logs), max(logs)
        low, high = (math.floor(low), math.floor(high) + 1) if whole else (low - 0.02, high + 0.02)
        return cls(low, high, start, stop)

    def __call__(self, value: float) -> float:
        share = min(1, (math.log10(value) - self.low) / (self.high - self.low))
        return round(self.start + share * (self.stop - self.start), 1)

    @property
    def powers(self) -> list[tuple[float, str]]:
        """The positions and labels of at most six ticks."""
        step = math.ceil((self.high - self.low) / 5)
        return [
            (self(10**n), f"{10**n:g}" if -3 < n < 4 else f"1e{n}")
            for n in range(int(self.low), int(self.high) + 1, step)
        ]


def strokes(thumbnail: Sequence[Sequence[int]], density: float) -> dict[int, str]:
    """Return an SVG path for each shade, along the runs of cells that have it. Its dashes are the dots."""
    paths: dict[int, str] = defaultdict(str)
    for y, line in enumerate(display.shades(thumbnail, density, SHADES)):
        for shade, run in groupby(enumerate(line), key=lambda cell: cell[1]):
            cells = list(run)
            paths[shade] += f"M{cells[0][0]} {y}h{len(cells)}"
    return {shade: path for shade, path in paths.items() if shade}


def bins(histogram: Sequence[int]) -> list[tuple[str, int, float]]:
    """Return each bin's least row length, its number of rows, and its logarithmic height from 0 to 1."""
    top = math.log1p(max(histogram, default=0)) or 1
    return [(_bin_label(n), rows, math.log1p(rows) / top) for n, rows in enumerate(histogram)]


def _bin_label(number: int) -> str:
    least = 2 ** (number - 1) if number else 0
    if least >= 2**20:
        return f"{least // 2**20}M"
    return f"{least // 2**10}k" if least >= 2**10 else str(least)


@dataclass(frozen=True)
class Progress:
    """A chart of a search: a dot for each trial, and a line that follows the best time so far."""

    dots: list[tuple[float, float, str]]
    line: str  # an SVG path
    scale: LogScale
    fastest: float
    slowest: float  # the top of the axis, along which any slower trials lie


def progress(
    trials: Sequence[tuple[str, float | None]], left: float, right: float, top: float, bottom: float
) -> Progress | None:
    """Lay out the trials' chart in this box, or return None if no trial passed."""
    step = (right - left) / max(len(trials) - 1, 1)
    passed = [(round(left + n * step, 1), time, format) for n, (format, time) in enumerate(trials) if time]
    if not passed:
        return None
    best = list(accumulate((time for _, time, _ in passed), min))
    slowest = min(max(time for _, time, _ in passed), 2 * best[0])
    y = LogScale.over([best[-1], slowest], bottom, top)
    falls = "".join(
        f"H{x}V{y(time)}" for (x, time, _), least in zip(passed, best, strict=True) if time == least
    )
    dots = [(x, y(time), format) for x, time, format in passed[:: ceil_div(len(passed), _MOST_DOTS)]]
    return Progress(dots, f"M{passed[0][0]} {y(best[0])}{falls}H{right}", y, best[-1], slowest)
