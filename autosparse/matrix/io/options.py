"""The options with which a user settles how a file is read."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from autosparse.errors import InputError, InputTypeError

_LISTED = 12  # names in a message


@dataclass(frozen=True)
class Options:
    """The options of `asp.load`, which docs/files.md describes."""

    key: str | None = None  # which of a file's matrices
    columns: Sequence[str | int] | None = None  # an edge list's source, target and perhaps weight
    renumber: bool = False  # whether an edge list's ids are names, to be numbered in sorted order
    header: bool | None = None  # whether a table's first row is a header or sizes; None if the file shows it
    dense: bool = False  # whether a table is a dense matrix, and not an edge list
    bipartite: bool = False  # whether an edge list's sources and targets have their own ids

    def __post_init__(self) -> None:
        if not isinstance(self.key, str | None):
            raise InputTypeError(f"key must be a name, got {self.key!r}")
        flags = {"renumber": self.renumber, "dense": self.dense, "bipartite": self.bipartite}
        if self.header is not None:
            flags["header"] = self.header
        for name, value in flags.items():
            if value not in (True, False):
                raise InputTypeError(f"{name} must be true or false, got {value!r}")
            object.__setattr__(self, name, bool(value))
        if self.dense and (self.columns is not None or self.renumber or self.bipartite):
            raise InputError("columns, renumber and bipartite are for edge lists, and do not go with dense")
        if isinstance(self.columns, str):
            object.__setattr__(self, "columns", self.columns.split(","))
        if self.columns is not None and not (
            isinstance(self.columns, Sequence) and len(self.columns) in (2, 3)
        ):
            raise InputError(f"columns must be a source, a target and perhaps a weight; got {self.columns!r}")

    def pick(self, names: Collection[str], *usual: str) -> str:
        """Return the matrix that `key` names, or else the only one, or the one with a `usual` name."""
        shown = ", ".join(list(names)[:_LISTED])
        if len(names) > _LISTED:
            shown += ", ..."
        if not names:
            raise InputError("it holds no matrix")
        if self.key is not None and self.key not in names:
            raise InputError(f"it has no matrix {self.key!r}: key= (or --key) takes one of {shown}")
        wanted = usual if self.key is None else (self.key,)
        meant = [name for name in names if name in wanted] or list(names)
        if len(meant) > 1:
            raise InputError(f"it holds {len(names)} matrices: choose one with key= (or --key) from {shown}")
        return meant[0]
