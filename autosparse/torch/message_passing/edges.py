"""A graph in any form that PyG takes, as the matrix whose rows are targets and whose columns are sources."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch_geometric import EdgeIndex, Index
from torch_geometric.index import ptr2index

from autosparse.concurrency.lazy import cached_property
from autosparse.torch.device_sorting import keep_sorted
from autosparse.torch.memo import sealed_copies
from autosparse.torch.message_passing.expressions import Leaf, Refusal
from autosparse.torch.ops import Matrix
from autosparse.torch.sparse_buffers import LAYOUTS, pattern_of


def plain(index: Any) -> Any:
    """Return the ordinary tensor inside an `EdgeIndex` or an `Index`, and anything else as it is."""
    return index.as_tensor() if type(index) in (EdgeIndex, Index) else index


def is_graph(value: Any) -> bool:
    """Return whether this is an edge list or a sparse adjacency matrix."""
    if type(value) not in (torch.Tensor, EdgeIndex):
        return False
    if value.layout is torch.strided:
        return value.dtype in (torch.int64, torch.int32) and value.dim() == 2 and value.shape[0] == 2
    return value.layout in LAYOUTS and value.dim() - value.dense_dim() == 2


class Edges:
    """The edges that one call of `propagate` or `edge_updater` runs over."""

    def __init__(self, graph: Any, flow: str = "source_to_target", avoids_sorting: bool = False) -> None:
        self.graph, self.avoids_sorting = graph, avoids_sorting
        self.device, self.on_gpu = graph.device, graph.is_cuda
        self.kernels: set[str] = set()  # "sorted" or "unsorted", for what each kernel on them needs
        self._sizes: dict[str, int] = {}
        self._gathered: set[int] = set()  # the storages of the tensors that PyG would have copied rows of
        if graph.layout is torch.strided:
            self.pattern, self._transposed = [plain(graph)], flow == "source_to_target"
        else:
            self.pattern, self._transposed = pattern_of(graph), graph.layout is torch.sparse_csc
            self._sizes = {"row": graph.shape[0], "column": graph.shape[1]}
        self._copies: list[Any] | None = None
        self.count: int = self.pattern[-1].shape[-1]
        self.listing = Leaf("entry", self.pattern[-1])  # it shows whether the edges have been edited since

    @cached_property
    def index(self) -> dict[str, Any]:
        """Each edge's target, which is its row, and its source."""
        if len(self.pattern) == 1:
            first, second = self.pattern[0].unbind()
        else:
            first, second = ptr2index(self.pattern[0], output_size=self.count), self.pattern[1]
        return {"row": second, "column": first} if self._transposed else {"row": first, "column": second}

    def side_of(self, index: Any) -> str | None:
        """Return "row" if a vector lists the targets, "column" if the sources, and otherwise None."""
        index = plain(index)
        if type(index) is not torch.Tensor or index.shape != (self.count,) or index.device != self.device:
            return None
        for is_same in (_is_same_memory,) if self.on_gpu else (_is_same_memory, torch.equal):
            for side, known in self.index.items():
                if index.dtype == known.dtype and is_same(index, known):
                    return side
        return None

    def accepts(self, side: str, nodes: int) -> bool:
        """Note the number of nodes on one side. Return False if another number was noted before."""
        return self._sizes.setdefault(side, nodes) == nodes

    def note_gathered(self, tensor: Any) -> None:
        self._gathered.add(tensor.untyped_storage().data_ptr())

    def safe_to_save(self, tensor: Any) -> Any:
        """Return the tensor, or a copy if its owner may edit it before backward, as in `x += conv(x)`."""
        is_exposed = torch.is_grad_enabled() and tensor.untyped_storage().data_ptr() in self._gathered
        return tensor.clone() if is_exposed else tensor

    def rows_for_step(self, side: str, tensor: Any, *parameters: Any) -> Any:
        """Return one side's rows for a step that was written for edges, but runs once for each node.

        The gradient of a node that no edge reads is zero, but zero times NaN or Inf is not. So if there may
        be either, such nodes are zeroed and cut off from the gradient.
        """
        if side not in ("row", "column") or not torch.is_grad_enabled():
            return tensor
        if not self.on_gpu and all(math.isfinite(each.detach().sum()) for each in (tensor, *parameters)):
            return self.safe_to_save(tensor)
        is_read = tensor.new_zeros(len(tensor), dtype=torch.bool).scatter_(0, self.index[side].long(), True)
        return tensor.where(is_read.view(-1, *[1] * (tensor.dim() - 1)), 0)

    @cached_property
    def degrees(self) -> Any:
        """The number of edges of each target, in float64."""
        ones = torch.ones(self.count, dtype=torch.float64)
        return ones.new_zeros(self.size("row")).index_add_(0, self.index["row"], ones)

    def targets(self) -> Any:
        """Return the nodes that some edge leads to."""
        return torch.from_numpy(np.flatnonzero(self.degrees.numpy()))  # torch takes ten times as long

    def matrix(self) -> Matrix:
        """Return the matrix, on a copy of the pattern that all its kernels share, forward and backward."""
        self.listing.current()
        if self._copies is None and self.on_gpu:
            self._copies = [keep_sorted(tensor.clone()) for tensor in self.pattern]
        pattern = self._copies = self._copies or sealed_copies(self.pattern)
        rows, cols = self.size("row"), self.size("column")
        return Matrix(pattern, cols, rows).T if self._transposed else Matrix(pattern, rows, cols)

    def forget_copies(self) -> None:
        self._copies = None

    def size(self, side: str) -> int:
        """Return the number of nodes on one side."""
        if side in self._sizes:
            return self._sizes[side]
        if self.on_gpu:
            raise Refusal("it would have to wait for the GPU to count the nodes")
        return max([int(self.index[side].max()) + 1, *self._sizes.values()])  # square, if that fits


def _is_same_memory(a: Any, b: Any) -> bool:
    return a.data_ptr() == b.data_ptr() and a.stride() == b.stride()
