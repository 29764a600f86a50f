"""One of the matrix's entries, as generated code sees it on any target."""

from __future__ import annotations

from dataclasses import dataclass

from autosparse.backends.codegen.ir import Expr


@dataclass(frozen=True)
class Entry:
    row: Expr
    column: Expr = None
    number: Expr = None  # in the caller's order; 0 for padding
    place: int = 0  # of its row, in the row block
    slot: Expr = None  # among the packed values
    value: Expr = None  # if it has been loaded
    is_real: Expr = True  # and not padding, where the kernel must know

    def line_of(self, index: str) -> Expr:
        """Return where an operand with this kind of index is read."""
        return {"row": self.row, "column": self.column, "entry": self.number, "shared": 0}[index]
