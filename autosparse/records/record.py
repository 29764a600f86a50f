"""The results of queries on the log."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from itertools import groupby
from typing import Any, ClassVar, TypeVar

from autosparse import display
from autosparse.knobs import Config
from autosparse.schedule.words import call_name, describe


@dataclass(frozen=True, repr=False)
class Measurement:
    """A config of one workload, and the seconds that a call of it took."""

    HEADER: ClassVar[tuple[str, ...]]

    id: str  # the workload's
    matrix: str  # its name when it was first tuned, for display only: the fingerprint identifies it
    fingerprint: str
    rows: int
    cols: int
    nnz: int
    op: str
    params: dict[str, Any]  # the operator's, and the operands' shapes that do not follow from the width
    width: int | None  # None for a kernel that takes any width
    dtype: str
    device: str
    threads: int
    format: str
    config: Config
    seconds: Any

    @property
    def title(self) -> str:
        return self.matrix or f"{self.rows}x{self.cols} {self.fingerprint[:8]}"

    @property
    def call(self) -> str:
        return call_name(self.op, self.params, self.width, self.dtype)

    def cells(self) -> tuple[str, ...]:
        """Return the text of each column in `HEADER`."""
        return self.title, self.call, display.duration(self.seconds)

    def to_json(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)} | {"config": dict(self.config)}


@dataclass(frozen=True, repr=False)
class Record(Measurement):
    """The best config of one workload."""

    HEADER = ("matrix", "call", "time", "over default", "library", "winner")

    seconds: float
    baselines: dict[str, float] = field(default_factory=dict)  # seconds of "default", "scipy" or "cusparse"

    def speedup(self, baseline: str) -> float | None:
        """Return the speedup over a baseline, or None if that baseline was not measured."""
        return self.baselines[baseline] / self.seconds if baseline in self.baselines else None

    @property
    def library_speedup(self) -> float | None:
        """The speedup over SciPy or, on a GPU, over cuSPARSE."""
        return self.speedup("scipy") or self.speedup("cusparse")

    def cells(self) -> tuple[str, ...]:
        gains = self.speedup("default"), self.library_speedup
        return *super().cells(), *map(display.times, gains), describe(self.config)

    def __repr__(self) -> str:
        title, call, time, gain, _, winner = self.cells()
        return display.printable(f"<Record {title}, {call}: {time}, {gain} the default, {winner}>")


@dataclass(frozen=True, repr=False)
class Trial(Measurement):
    """One measurement. If it failed it has no seconds, and `detail` has the cause."""

    HEADER = ("matrix", "call", "time", "over default", "status", "config")

    seconds: float | None
    ratio: float | None  # the time over the default's
    status: str
    detail: str
    created: str

    def cells(self) -> tuple[str, ...]:
        status = f"{self.status}: {self.detail}" if self.detail else self.status
        speedup = self.ratio and 1 / self.ratio
        return *super().cells(), display.times(speedup), status, describe(self.config)

    def __repr__(self) -> str:
        title, call, time, _, status, config = self.cells()
        return display.printable(f"<Trial {title}, {call}: {time}, {status}, {config}>")


Item = TypeVar("Item", bound=Measurement)


class Listing(list[Item]):
    """A list of records or trials, which prints as one table for each device."""

    def __init__(self, item_type: type[Item], items: Iterable[Item]) -> None:
        super().__init__(items)
        self._item_type = item_type

    def to_json(self) -> list[dict[str, Any]]:
        return [item.to_json() for item in self]

    def to_csv(self) -> str:
        return display.csv_text(self.to_json(), [each.name for each in fields(self._item_type)])

    def __repr__(self) -> str:
        tables = []
        for (device, threads), group in groupby(
            sorted(self, key=_device_and_threads), key=_device_and_threads
        ):
            items = list(group)
            library = "cuSPARSE" if any("cusparse" in getattr(i, "baselines", ()) for i in items) else "SciPy"
            header = [f"over {library}" if name == "library" else name for name in self._item_type.HEADER]
            tables.append(
                display.table(
                    map(self._item_type.cells, items), header, f"{device}, threads allowed: {threads}"
                )
            )
        return "\n".join(tables) or "[]"


def _device_and_threads(item: Measurement) -> tuple[str, int]:
    return item.device, item.threads
