"""Limits on the sizes that a file declares, which are checked before any memory is allocated."""

from autosparse.errors import InputError
from autosparse.hardware.cgroups import memory_limit
from autosparse.matrix.pattern import checked_count, checked_shape

_BYTES_PER_ROW, _BYTES_PER_ENTRY = 24, 40  # at the peak of loading and sorting


def require_room(shape: tuple[int, int], entries: int) -> tuple[int, int]:
    """Return the checked shape, or raise `InputError` if a matrix of this size cannot be loaded."""
    rows, cols = checked_shape(shape)
    needed = _BYTES_PER_ROW * rows + _BYTES_PER_ENTRY * checked_count(entries)
    require_memory(needed, f"a {rows:,} x {cols:,} matrix of {entries:,} entries")
    return rows, cols


def require_memory(needed: int, what: str) -> None:
    if needed > (memory := memory_limit()):
        raise InputError(
            f"{what} needs {needed / 2**30:,.1f} GiB of memory, and there are {memory / 2**30:,.1f}"
        )
