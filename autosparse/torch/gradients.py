"""Each op's gradient, in terms of the ops: so it runs on tuned kernels, and has a gradient of its own."""

from __future__ import annotations

from typing import Any

import torch

from autosparse.torch import ops
from autosparse.torch.library import gradient_of, has_no_gradient, lined, summed_to

Wanted = set[str]
Found = dict[str, Any]


def _product(index: Any, X: Any, E: Any, rows: int, transposed: bool) -> Any:
    return ops.gspmm(index, X, E, rows, "mul", "sum", transposed)


def _entry_products(index: Any, U: Any, V: Any, like: Any) -> Any:
    """`U[i] * V[j]` for each entry, summed to the features of `like`."""
    axes = max(U.dim(), V.dim())
    if U.is_complex():
        return summed_to(lined(U[index[0]], axes) * lined(V[index[1]], axes), like)
    if axes > 1 and lined(like, max(axes, like.dim())).shape[-1] == 1:
        return summed_to(ops.gsddmm(index, U, V, "dot").unsqueeze(-1), like)
    return summed_to(ops.gsddmm(index, U, V, "mul"), like)


@gradient_of(ops.gspmm, with_result=True)
def _gspmm(
    wanted: Wanted,
    G: Any,
    Y: Any,
    index: Any,
    X: Any,
    E: Any,
    rows: int,
    message: str,
    reduce: str,
    transposed: bool,
) -> Found:
    row, cols = index[int(transposed)], X.shape[0]
    if reduce in ("max", "min"):
        return _of_extremes(G, Y, index, X, E, message, transposed)
    scales = message in ("mul", "div") and E is not None
    factor = None if not scales else E.conj() if message == "mul" else 1 / E
    if reduce == "mean":
        counts = row.new_zeros(rows).index_add_(0, row, torch.ones_like(row))
        if E is None:  # the entries are fewer than the features
            factor = (
                counts.index_select(0, row)
                .to(torch.promote_types(G.dtype, torch.float32))
                .reciprocal()
                .to(G.dtype)
            )
        else:
            G = G / lined(counts.clamp(min=1), G.dim())
    found: Found = {"E": None}
    if "X" in wanted:
        found["X"] = summed_to(_product(index, G, factor, cols, not transposed), X)
    if "E" in wanted and scales:
        products = _entry_products(index, *((X.conj(), G) if transposed else (G, X.conj())), E)
        found["E"] = products if message == "mul" else -products / (E * E)
    elif "E" in wanted and message != "copy":
        found["E"] = summed_to(G[row] if message == "add" else -G[row], E)
    return found


def _of_extremes(G: Any, Y: Any, index: Any, X: Any, E: Any, message: str, transposed: bool) -> Found:
    """The entries that tie for the top share its gradient."""
    (row, col), (rows, cols) = index.flip(0) if transposed else index, (Y.shape[0], X.shape[0])
    x = lined(X[col], Y.dim())
    e = torch.ones_like(x) if E is None or message == "copy" else lined(E, Y.dim())
    messages, by_x, by_e = {
        "copy": lambda: (x, 1, 0),
        "add": lambda: (x + e, 1, 1),
        "sub": lambda: (x - e, 1, -1),
        "mul": lambda: (x * e, e, x),
        "div": lambda: (x / e, 1 / e, -x / (e * e)),
    }[message]()
    wins = (messages == Y[row]).to(G.dtype)
    shares = wins * (G / ops.entry_sums(index, wins, rows, cols, transposed).clamp(min=1))[row]
    found = {"X": summed_to(ops.entry_sums(index, shares * by_x, cols, rows, not transposed), X)}
    return found | {"E": None if E is None or message == "copy" else summed_to(shares * by_e, E)}


@gradient_of(ops.entry_sums)
def _entry_sums(wanted: Wanted, G: Any, index: Any, E: Any, rows: int, cols: int, transposed: bool) -> Found:
    return {"E": G[index[int(transposed)]]}


@gradient_of(ops.gsddmm)
def _gsddmm(wanted: Wanted, G: Any, index: Any, U: Any, V: Any, message: str) -> Found:
    rows, cols = U.shape[0], V.shape[0]
    G = G.unsqueeze(-1) if message == "dot" and G.dim() > 1 else G
    found = {}
    if "U" in wanted and message in ("add", "sub"):
        found["U"] = summed_to(ops.entry_sums(index, G, rows, cols, False), U)
    elif "U" in wanted:
        found["U"] = summed_to(_product(index, 1 / V if message == "div" else V, G, rows, False), U)
    if "V" in wanted:
        is_sum = message in ("add", "sub")
        total = summed_to(
            ops.entry_sums(index, G, cols, rows, True) if is_sum else _product(index, U, G, cols, True), V
        )
        found["V"] = (
            -total
            if message == "sub"
            else torch.where(total == 0, 0, -total / V**2)
            if message == "div"
            else total
        )
    return found


@gradient_of(ops.sddmm)
def _sddmm(wanted: Wanted, G: Any, index: Any, values: Any, U: Any, V: Any) -> Found:
    found = _gsddmm(wanted, G * lined(values, G.dim()), index, U, V, "dot")
    if "values" in wanted:
        found["values"] = summed_to(G * lined(ops.gsddmm(index, U, V, "dot"), G.dim()), values)
    return found


@gradient_of(ops.softmax, with_result=True)
def _softmax(wanted: Wanted, G: Any, weights: Any, index: Any, values: Any, rows: int, cols: int) -> Found:
    return {"values": weights * (G - ops.entry_sums(index, weights * G, rows, cols, False)[index[0]])}


@gradient_of(ops.attention, with_result=True)
def _attention(
    wanted: Wanted, G: Any, Y: Any, index: Any, Q: Any, K: Any, V: Any, scale: float | None
) -> Found:
    """The weights are worked out again, and no entry's features are stored."""
    rows, cols = Q.shape[0], K.shape[0]
    scale = max([1, *Q.shape[1:][-1:], *K.shape[1:][-1:]]) ** -0.5 if scale is None else scale
    weights = ops.softmax(index, ops.gsddmm(index, Q, K, "dot") * scale, rows, cols)
    if V.dim() == 1:  # its one number is a last axis that the result lacks
        G, Y = G.unsqueeze(-1), Y.unsqueeze(-1)
    spread = weights if weights.dim() == 1 else weights.unsqueeze(-1)
    excess = ops.gsddmm(index, G, V, "dot") - (G * Y).sum(-1)[index[0]]
    scores = weights * summed_to(excess, weights) * scale
    return _renamed(_gsddmm({"U", "V"}, scores, index, Q, K, "dot"), U="Q", V="K") | {
        "V": summed_to(_product(index, G, spread, cols, True), V)
    }


def _renamed(found: Found, **names: str) -> Found:
    return {names[name]: gradient for name, gradient in found.items()}


@gradient_of(ops.linear, with_result=True)
def _linear(
    wanted: Wanted,
    G: Any,
    Y: Any,
    index: Any,
    values: Any,
    X: Any,
    bias: Any,
    rows: int,
    relu: bool,
    transposed: bool,
) -> Found:
    G, cols = G * (Y > 0) if relu else G, X.shape[-1]
    found = {"bias": G.reshape(-1, rows).sum(0) if "bias" in wanted else None}
    if "X" in wanted:
        found["X"] = ops.linear(index, values, G, None, cols, False, not transposed)
    if "values" in wanted:
        sides = G.reshape(-1, rows).T, X.reshape(-1, cols).T
        found["values"] = ops.gsddmm(index, *sides[:: -1 if transposed else 1], "dot")
    return found


@gradient_of(ops.add)
def _add(wanted: Wanted, G: Any, index: Any, values: Any, D: Any, rows: int, cols: int) -> Found:
    return {"D": G.sum_to_size(D.shape), "values": G[..., index[0], index[1]].sum_to_size(index.shape[1])}


@gradient_of(ops.graph_attention, with_result=True)
def _graph_attention(wanted: Wanted, G: Any, Y: Any, *arguments: Any) -> Found:
    return dict(zip(("own", "source", "X"), ops.graph_attention_backward(*arguments, Y, G), strict=True))


has_no_gradient(ops.graph_attention_backward)
