"""From a tensor of coordinates to the structure that holds its kernels."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from autosparse.dispatch.sorting import sort_entries
from autosparse.dispatch.structure import Structure, Valued
from autosparse.errors import InputError
from autosparse.matrix.pattern import Pattern
from autosparse.runtime.gpu_arrays import as_array, on_host
from autosparse.torch.memo import attach, derived, fingerprint

_VALUE_SETS = 4  # that stay packed for one graph


class Graph:
    def __init__(self, structure: Structure) -> None:
        self.structure, self._ones = structure, Valued(structure, None, True)
        self._packed: dict[Hashable, Valued] = {}

    def holding(self, values: Any = None) -> Valued:
        """Values that come again, as a graph's normalisation does, are not packed again."""
        if values is None:
            return self._ones
        if values.shape[:1] != ((nnz := self.structure.pattern.nnz),):
            raise InputError(
                f"values must have shape ({nnz}, ...), one for each entry; got {tuple(values.shape)}"
            )
        array: Any = as_array("values", values.detach())
        if values.is_cuda or values.dim() > 1:  # these are read where they are
            return Valued(self.structure, array, True)
        if (valued := self._packed.pop(key := fingerprint(values), None)) is None:
            valued = Valued(self.structure, array.copy(), True)
        self._packed = dict([*self._packed.items(), (key, valued)][-_VALUE_SETS:])
        return valued


def graph_of(index: Any, rows: int, cols: int, transposed: bool = False) -> Graph:
    """`index` is [2, entries]: the rows and then the columns or, if `transposed`, the other way round."""
    if index.dim() != 2 or len(index) != 2:
        raise InputError(f"index must have shape (2, entries), got {tuple(index.shape)}")

    def build() -> Graph:
        row, col = on_host(as_array("index", index))[:: -1 if transposed else 1]
        return Graph(Structure(Pattern.from_coo(row, col, (rows, cols), sort_entries)))

    return derived(("graph", rows, cols, transposed), [index], build)


def index_of(structure: Structure, device: Any) -> Any:
    """Coordinates for which `graph_of` gives this structure, with its pin and its tuned kernels."""
    index = torch.from_numpy(np.array(structure.pattern.coords())).to(device)
    attach(("graph", *structure.pattern.shape, False), index, Graph(structure))
    return index
