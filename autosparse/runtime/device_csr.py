"""A pattern that is sorted on a GPU, and never comes to the host."""

from typing import Any, NamedTuple

from autosparse.schedule.pin import Pin

UNPACKED = Pin("csr", {"partitions": 1, "order": "natural"})  # the configs that can read one


class DeviceCsr(NamedTuple):
    """Contiguous int32 torch tensors on one GPU. The entries are sorted by row, and are all in range."""

    indptr: Any
    indices: Any
    order: Any  # the caller's number for each entry
    entry_rows: Any
