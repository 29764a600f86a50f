"""The ops. Each takes a matrix as `index`, its [2, entries] coordinates, and tensors of one dtype."""

from __future__ import annotations

from typing import Any

import torch

from autosparse import ops
from autosparse.ops import graph_attention as gat
from autosparse.torch.graphs import graph_of
from autosparse.torch.library import define, features_of


def _messages(index: Any, X: Any, E: Any, rows: int, message: str, *more: Any) -> Any:
    return X.new_empty(rows, *features_of(X, None if message == "copy" else E))


@define(
    "(Tensor index, Tensor X, Tensor? E, SymInt rows, str message, str reduce, bool transposed) -> Tensor",
    _messages,
)
def gspmm(index: Any, X: Any, E: Any, rows: int, message: str, reduce: str, transposed: bool) -> Any:
    """An E of one number for each entry is the matrix's values, and None is ones."""
    graph = graph_of(index, rows, len(X), transposed)
    if E is not None and E.dim() > 1:
        return graph.holding().run(ops.gspmm.gspmm.bind(2, message=message, reduce=reduce), (X, E))
    if (message, reduce) == ("mul", "sum"):
        return graph.holding(E).run((ops.spmv.spmv if X.dim() == 1 else ops.spmm.spmm).bind(1), (X,))
    return graph.holding(E).run(ops.gspmm.gspmm.bind(1, message=message, reduce=reduce), (X,))


@define(
    "(Tensor index, Tensor E, SymInt rows, SymInt cols, bool transposed) -> Tensor",
    lambda index, E, rows, cols, transposed: E.new_empty(rows, *E.shape[1:]),
)
def entry_sums(index: Any, E: Any, rows: int, cols: int, transposed: bool) -> Any:
    return graph_of(index, rows, cols, transposed).holding().run(gat.entry_sums.bind(1), (E,))


def _pairs(index: Any, U: Any, V: Any, message: str) -> Any:
    return U.new_empty(index.shape[1], *features_of(U, V)[: -1 if message == "dot" else None])


@define("(Tensor index, Tensor U, Tensor V, str message) -> Tensor", _pairs)
def gsddmm(index: Any, U: Any, V: Any, message: str) -> Any:
    return graph_of(index, len(U), len(V)).holding().run(ops.gsddmm.gsddmm.bind(2, message=message), (U, V))


@define(
    "(Tensor index, Tensor values, Tensor U, Tensor V) -> Tensor",
    lambda index, values, U, V: U.new_empty(index.shape[1], *features_of(values, _pairs(index, U, V, "dot"))),
)
def sddmm(index: Any, values: Any, U: Any, V: Any) -> Any:
    return graph_of(index, len(U), len(V)).holding(values).run(ops.sddmm.sddmm.bind(2), (U, V))


@define(
    "(Tensor index, Tensor values, SymInt rows, SymInt cols) -> Tensor",
    lambda index, values, rows, cols: values.new_empty(values.shape),
)
def softmax(index: Any, values: Any, rows: int, cols: int) -> Any:
    return graph_of(index, rows, cols).holding(values).run(ops.softmax.softmax.bind(0), ())


def _attended(index: Any, Q: Any, K: Any, V: Any, scale: float | None) -> Any:
    heads = torch.broadcast_shapes(*(tensor.shape[1:-1] for tensor in (Q, K, V)))
    return V.new_empty(Q.shape[0], *heads, *V.shape[1:][-1:])


@define("(Tensor index, Tensor Q, Tensor K, Tensor V, float? scale) -> Tensor", _attended)
def attention(index: Any, Q: Any, K: Any, V: Any, scale: float | None) -> Any:
    return (
        graph_of(index, len(Q), len(K)).holding().run(ops.attention.attention.bind(3, scale=scale), (Q, K, V))
    )


@define(
    "(Tensor index, Tensor? values, Tensor X, Tensor? bias, SymInt rows, bool relu, bool transposed)"
    " -> Tensor",
    lambda index, values, X, bias, rows, *flags: X.new_empty(*X.shape[:-1], rows),
)
def linear(index: Any, values: Any, X: Any, bias: Any, rows: int, relu: bool, transposed: bool) -> Any:
    operands = (X,) if bias is None else (X, bias)
    matrix = graph_of(index, rows, X.shape[-1], transposed).holding(values)
    return matrix.run(ops.linear.linear.bind(len(operands), relu=relu), operands)


@define(
    "(Tensor index, Tensor? values, Tensor D, SymInt rows, SymInt cols) -> Tensor",
    lambda index, values, D, rows, cols: D.new_empty(*D.shape[:-2], rows, cols),
)
def add(index: Any, values: Any, D: Any, rows: int, cols: int) -> Any:
    return graph_of(index, rows, cols).holding(values).run(ops.add.add.bind(1), (D,))


_GAT = "Tensor edges, Tensor own, Tensor source, Tensor X, Tensor? keep, float slope"


@define(f"({_GAT}) -> Tensor", lambda edges, own, source, X, *more: X.new_empty(own.shape[0], *X.shape[1:]))
def graph_attention(edges: Any, own: Any, source: Any, X: Any, keep: Any, slope: float) -> Any:
    """`edges` go from their first row to their second. X has features after its heads, and no other does."""
    operands = (own, source, X, *([] if keep is None else [keep[..., None]]))
    graph = graph_of(edges, len(own), len(X), True).holding()
    return graph.run(gat.graph_attention.bind(len(operands), slope=slope), operands)


@define(
    f"({_GAT}, Tensor result, Tensor G) -> (Tensor, Tensor, Tensor)",
    lambda edges, own, source, X, *more: tuple(t.new_empty(t.shape) for t in (own, source, X)),
)
def graph_attention_backward(
    edges: Any, own: Any, source: Any, X: Any, keep: Any, slope: float, result: Any, G: Any
) -> tuple[Any, Any, Any]:
    """It stores a few numbers for each entry and head, and no features."""
    forward, back = (
        graph_of(edges, len(own), len(X), True).holding(),
        graph_of(edges, len(X), len(own)).holding(),
    )
    kept, G = [] if keep is None else [keep], G.contiguous()
    weights = forward.run(gat.graph_attention_weights.bind(2, slope=slope), (own, source))
    dots = forward.run(ops.gsddmm.gsddmm.bind(2, message="dot"), (G, X))
    operands = (own, source, torch.einsum("nhc,nhc->nh", G, result), weights, dots, *kept)
    scores = forward.run(gat.graph_attention_scores.bind(len(operands), slope=slope), operands)
    factors = [factor[..., None] for factor in (weights, *kept)]
    sums = (graph.run(gat.entry_sums.bind(1), (scores,)) for graph in (forward, back))
    return next(sums), next(sums), back.run(gat.graph_attention_sources.bind(1 + len(factors)), (G, *factors))
