"""What a layer's earlier calls have shown. It decides how a call is traced, and never what that returns."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from autosparse.dispatch.determinism import is_deterministic
from autosparse.dispatch.usage import USES
from autosparse.torch.message_passing.edges import is_graph, plain
from autosparse.torch.message_passing.tracing import Trace
from autosparse.torch.sparse_buffers import pattern_of

_HUGE = 2_000_000  # edges, from which a graph is sorted when it first comes
_LARGE = 50_000  # edges, from which that pays for a layer that is more than products
_TINY = 8_000  # edges, below which a product is faster unsorted, however often the graph comes
_RECENT_GRAPHS = 8


class History:
    def __init__(self) -> None:
        self.stored_for: list[str] = []
        self.refusal: str | None = None
        self._graphs: deque[Hashable] = deque(maxlen=_RECENT_GRAPHS)
        self._needs_sorting = False  # its latest trace was more than products that can run unsorted
        self._may_defer = True

    def note(self, trace: Trace) -> None:
        self.stored_for = trace.stored_for
        if trace.refusal and trace.has_deferred:  # which may have been the cause
            self._may_defer = False
        else:
            self.refusal = trace.refusal
        if trace.edges:
            self._needs_sorting = trace.edges.kernels != {"unsorted"}

    def trace_on_cpu(self, layer: Any, arguments: Iterable[Any]) -> Trace | None:
        """Return a trace for a call with these arguments, or None if it would be slower than PyG."""
        trace = Trace(layer)
        # In inference mode nothing would show that an operand has been edited meanwhile.
        trace.may_defer = self._may_defer and (trace.is_pygs or not torch.is_inference_mode_enabled())
        graph: Any = next(filter(is_graph, arguments), None)
        if graph is None or not graph.is_cpu:
            return trace
        is_listed = graph.layout is torch.strided
        indices = plain(graph) if is_listed else pattern_of(graph)[-1]
        count = indices.shape[-1]
        if is_listed and not self._needs_sorting:
            is_faster_unsorted = count < _TINY or (count < _HUGE and self._is_new(indices))
            trace.avoids_sorting = is_faster_unsorted and not _must_repeat(layer)
        elif count < _LARGE and self._is_new(indices) and not _must_repeat(layer):
            return None
        return trace

    def _is_new(self, indices: Any) -> bool:
        """Guess from a few of its edges whether the layer has not had this graph lately."""
        count = indices.shape[-1]
        sample = count, indices[..., :: count // 8 + 1].tolist()
        if sample in self._graphs:
            return False
        self._graphs.append(sample)
        return True


def _must_repeat(layer: Any) -> bool:
    """Return whether a second call must do just what the first did, as under either kind of checkpoint."""
    return (
        is_deterministic()
        or USES.get() is not None
        or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        or (layer.training and not torch.is_grad_enabled())
        or torch._C._current_graph_task_id() != -1
    )
