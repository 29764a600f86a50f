"""What a format says about itself, and the plain data that it packs from and to."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import numpy as np

from autosparse.concurrency.lazy import cached_property
from autosparse.formats.walk import Step, Walk
from autosparse.knobs import Knob, Value
from autosparse.matrix.features import Features

_BATCH = 1 << 19  # slots that are filled at a time, which bounds the temporary arrays


@dataclass(frozen=True)
class Rows:
    """The rows that a format is asked to pack, which fill a whole number of row blocks.

    Each row's columns ascend, and are below `width`.
    """

    lengths: np.ndarray
    columns: np.ndarray
    width: int
    symmetric_square: range | None = None  # the first rows' own numbers, if their square may be halved

    @cached_property
    def row_of_entry(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def only(self, chosen: np.ndarray) -> Rows:
        """Return the same rows with only the chosen entries."""
        lengths = np.bincount(self.row_of_entry[chosen], minlength=len(self.lengths))
        return Rows(lengths, self.columns[chosen], self.width)


@dataclass(frozen=True)
class Stream:
    """A packed stream, in which the chosen `entries` (all, if None) go to `slots` among the values."""

    steps: np.ndarray  # for each row block
    indices: np.ndarray
    slots: np.ndarray
    entries: np.ndarray | None = None
    row_blocks: np.ndarray | None = None  # the row or column of each, if the format chooses them itself
    offsets: np.ndarray | None = None  # for each slot, if `walk` reads offsets


@dataclass(frozen=True)
class FormatShape:
    """What a code generator knows of a format, as plain data that can be sent to the compiling process."""

    steps: list[Step] = field(hash=False)
    height: int
    pads: bool
    by_columns: bool
    whole_rows: bool
    is_plain: bool
    is_sliced: bool

    @property
    def can_mirror(self) -> bool:
        return any(step.is_mirrored for step in self.steps)

    @property
    def window(self) -> int:
        """The bound of the offsets that are stored with the values, or 0 if there are none."""
        return max(step.window for step in self.steps)


FORMATS: dict[str, type[Format]] = {}


class Format(ABC):
    """A way to store rows. Subclasses are frozen dataclasses, with a field for each of their knobs."""

    name: ClassVar[str]
    levels: ClassVar[tuple[str, ...]]  # as in TACO, from the outermost
    axes: ClassVar[tuple[int, ...]] = (0, 1)  # the axis that each level runs over: 0 for rows
    knobs: ClassVar[tuple[Knob, ...]] = ()
    orders: ClassVar[tuple[str, ...]] = ("natural",)  # the row orders that suit it, the default first
    pads: ClassVar[bool] = True  # whether it may store zeros that are not entries
    paneled: ClassVar[bool] = True  # whether it can be cut into column panels
    is_plain: ClassVar[bool] = False  # whether `pack` leaves every entry in its place, as CSR does
    is_sliced: ClassVar[bool] = False  # whether step k holds entry k of each row, with an index of its own
    # Whether a row block takes only rows that have the same columns, and is otherwise left part empty.
    follows_row_groups: ClassVar[bool] = False
    keeps_row_blocks: ClassVar[bool] = False  # whether a reordering moves whole row blocks, and not rows

    def __init_subclass__(cls) -> None:
        """Register each subclass that has a name of its own."""
        if "name" in vars(cls):
            FORMATS[cls.name] = cls

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Format:
        return cls(*(config[knob.name] for knob in cls.knobs))

    @classmethod
    def usual(cls) -> Format:
        """Return the format with each knob at its default."""
        return cls(*(knob.default for knob in cls.knobs))

    @abstractmethod
    def pack(self, rows: Rows) -> list[Stream]:
        """Return the rows as streams, in the order in which `walk` reads them."""

    @abstractmethod
    def walk(self, row_block: Walk) -> None:
        """Describe what one step of each stream of `pack` reads."""

    @abstractmethod
    def fill(self, features: Features, order: str) -> float:
        """Estimate how many values it stores for each entry, with the rows in this order."""

    def indices(self, features: Features, order: str) -> float:
        """Estimate how many indices it stores for each entry."""
        return self.fill(features, order) * self.steps[0].indices / self.steps[0].values

    @abstractmethod
    def __str__(self) -> str:
        """Describe the format in words."""

    @classmethod
    def suggest(cls, features: Features, *, lanes: int, vector_operand: bool) -> dict[str, Value]:
        """Return sensible knob values for a machine vector of `lanes` elements."""
        return {}

    @classmethod
    def own_values(cls, features: Features) -> dict[str, Value]:
        """Return knob values that this matrix calls for, which join those of a shipped search space."""
        return {}

    @property
    def sampled_block(self) -> tuple[int, int] | None:
        """The block shape whose fill `fill` asks the features for, so that it can be sampled if unlisted."""
        return None

    def within(self, columns: int) -> Format:
        """Return this format, narrowed so that it reads nothing outside a matrix of so many columns."""
        return self

    @property
    def by_columns(self) -> bool:
        """Whether a row block is a column, whose indices are rows."""
        return self.axes[0] == 1

    @property
    def whole_rows(self) -> bool:
        """Whether each row is in just one row block, with all of its entries."""
        return self.levels[0] == "dense" and not self.by_columns

    @cached_property
    def steps(self) -> list[Step]:
        row_block = Walk()
        self.walk(row_block)
        return row_block.streams

    @cached_property
    def shape(self) -> FormatShape:
        return FormatShape(*(getattr(self, each.name) for each in fields(FormatShape)))

    @cached_property
    def height(self) -> int:
        """The number of rows in a row block."""
        return 1 + max(row for step in self.steps for row in step.rows)


def fill_slots(
    entries: np.ndarray | None, values: np.ndarray, dtype: np.dtype, out: np.ndarray | None = None
) -> np.ndarray:
    """Put the caller's values in their slots. `entries` has each slot's entry, or -1 for padding."""
    if entries is None:
        return values.astype(dtype, copy=False)
    packed = np.empty(len(entries), dtype) if out is None else out
    for at in range(0, len(packed), _BATCH):
        numbers, part = entries[at : at + _BATCH], packed[at : at + _BATCH]
        part[:] = values.take(numbers)
        if numbers.min() < 0:
            part[numbers < 0] = 0
    return packed
