"""Formats that are no more than their two levels, such as CSC, doubly compressed rows and COO."""

from dataclasses import dataclass

import numpy as np

from autosparse.errors import InputError
from autosparse.formats.base import Format, Rows, Stream
from autosparse.formats.walk import Walk
from autosparse.matrix.features import Features

_PAIRS = (("dense", "compressed"), ("compressed", "compressed"), ("compressed", "singleton"))


@dataclass(frozen=True, repr=False)
class Levels(Format):
    """A format whose row blocks are the outer level's positions, and whose steps are the inner level's."""

    pads = False
    paneled = False

    def pack(self, rows: Rows) -> list[Stream]:
        coordinates, sides = (rows.row_of_entry, rows.columns), (len(rows.lengths), rows.width)
        order = np.argsort(coordinates[self.axes[0]], kind="stable")
        outer, inner = (coordinates[axis][order] for axis in self.axes)
        slots = np.empty_like(order)
        slots[order] = np.arange(len(order))
        if self.levels[0] == "dense":
            return [Stream(np.bincount(outer, minlength=sides[self.axes[0]]), inner, slots)]
        if self.levels[1] == "singleton":
            return [Stream(np.ones_like(outer), inner, slots, row_blocks=outer)]
        row_blocks, steps = np.unique(outer, return_counts=True)
        return [Stream(steps, inner, slots, row_blocks=row_blocks)]

    def walk(self, row_block: Walk) -> None:
        step = row_block.each_step()
        step.read_value(0, step.read_column())

    def fill(self, features: Features, order: str) -> float:
        return 1.0

    def __str__(self) -> str:
        sides = ("rows", "columns")
        levels = (f"{level} {sides[axis]}" for level, axis in zip(self.levels, self.axes, strict=True))
        return f"{self.name} ({', then '.join(levels)})"

    __repr__ = __str__


def define_format(name: str, levels: tuple[str, ...], axes: tuple[int, ...]) -> None:
    """Define, and so register, the format with these levels."""
    if levels not in _PAIRS:
        raise InputError(f"levels must be one of {', '.join(map(str, _PAIRS))}; got {levels}")
    if axes not in ((0, 1), (1, 0)):
        raise InputError(f"axes must be (0, 1) for rows first or (1, 0) for columns first, got {axes}")
    type(name, (Levels,), {"name": name, "levels": levels, "axes": axes})
