"""The builder through which a format says how it is walked, whatever the operator and target.

A format stores *row blocks* of a few rows. A row block owns a run of *steps* in each of the format's
*streams*, and all steps of a stream have the same shape: so many indices and so many values.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Column:
    """The column that lies `offset` after the one in the step's index number `index`.

    With `stored_offset`, it lies further on by the byte that is stored with the step's value of that number.
    """

    index: int
    offset: int = 0
    stored_offset: int | None = None

    def __add__(self, offset: int) -> Column:
        return replace(self, offset=self.offset + offset)


@dataclass
class Step:
    """The shape of a stream's steps, in which value `v` is at `rows[v]` of the row block and `columns[v]`."""

    indices: int = 0
    rows: list[int] = field(default_factory=list)
    columns: list[Column] = field(default_factory=list)
    window: int = 0  # the bound of the offset that is stored with each value, or 0 if none is
    is_mirrored: bool = (
        False  # whether the step is a square block, by rows, that also stands for its transpose
    )

    @property
    def values(self) -> int:
        return len(self.rows)

    def decode(self, indices: Sequence[Any], offsets: Any = ()) -> list[tuple[int, Any]]:
        """Given a step's indices and offsets, return each value's row in the row block and its column."""
        columns = {column: indices[column.index] + column.offset for column in self.columns}
        for column in columns:
            if column.stored_offset is not None:
                columns[column] += offsets[column.stored_offset]
        return [(row, columns[column]) for row, column in zip(self.rows, self.columns, strict=True)]

    def read_column(self) -> Column:
        """Take the stream's next index."""
        self.indices += 1
        return Column(self.indices - 1)

    def read_offset(self, column: Column, window: int) -> Column:
        """Take the next value's stored byte, which is below `window`, and return the column so far on."""
        self.window = max(self.window, window)
        return replace(column, stored_offset=self.values)

    def read_value(self, row: int, column: Column) -> None:
        """Take the stream's next value, as the entry at this place."""
        self.rows.append(row)
        self.columns.append(column)


@dataclass
class Walk:
    streams: list[Step] = field(default_factory=list)

    def each_step(self) -> Step:
        """Go through the row block's steps in the next stream."""
        self.streams.append(Step())
        return self.streams[-1]
