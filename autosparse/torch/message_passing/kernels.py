"""Turning expressions into formulas, and running those as `torch.ops.autosparse.apply`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from autosparse.ops.derived import operator_for
from autosparse.ops.formulas import Formula, PerEntry, Softmax
from autosparse.ops.gspmm import gspmm
from autosparse.ops.terms import Operand
from autosparse.torch.message_passing.edges import Edges
from autosparse.torch.message_passing.expressions import (
    Call,
    Concatenation,
    Expression,
    Leaf,
    Node,
    Unsupported,
    Weights,
    factors_of,
    map_leaves,
)
from autosparse.torch.message_passing.products import Product

_WHERE: Any = np.where  # it takes terms too, although its type does not say so

# The functions that a `Call` can name, on terms.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "neg": np.negative,
    "abs": np.absolute,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "square": np.square,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "leaky_relu": lambda x, slope: _WHERE(x > 0, x, slope * x),
    "elu": lambda x, alpha: _WHERE(x > 0, x, alpha * (np.exp(x) - 1)),
}


def stored(edges: Edges, expression: Expression) -> Any:
    """Return the expression as a new tensor, with a row for each edge."""
    node = expression.node
    edges.listing.current()
    if isinstance(node, Concatenation):
        return torch.cat([stored(edges, part) for part in node.parts], -1)
    if isinstance(node, Weights):
        return _weights(edges, node).tensor.clone()  # the softmax's gradient reads the original
    if isinstance(node, Leaf):
        tensor = node.current()
        return tensor.clone() if node.index == "entry" else tensor.index_select(0, edges.index[node.index])
    return _run(edges, "per_entry", expression.dtype, node).reshape(edges.count, *expression.features)


def summed(edges: Edges, expression: Expression) -> Any:
    """Return the expression's sum over its last axis, for each edge."""
    result = _run(edges, "summed", expression.dtype, expression.node)
    return result.reshape(edges.count, *expression.features[:-1])


def aggregated(edges: Edges, expression: Expression, reduce: str) -> Any:
    """Return the "sum", "mean", "max" or "min" of the expression over each target's edges."""
    node, dtype = expression.node, expression.dtype
    if isinstance(node, Concatenation):
        return torch.cat([aggregated(edges, part, reduce) for part in node.parts], -1)
    if product := Product.of(edges, expression, reduce):
        result = product.run()
    elif reduce == "sum" and (attention := _as_attention(factors_of(node))):
        result = _run(edges, "softmax", dtype, *attention)
        if result.requires_grad:  # its gradient reads it, and a sum's caller may edit it in place
            result = result.clone()
    else:
        result = _run(edges, reduce, dtype, node)
    shape = len(result), *expression.features
    return result if result.shape == shape else result.reshape(shape)


def _as_attention(factors: list[Node]) -> tuple[Node, Node] | None:
    """Return the score and the message, if one factor is a softmax that is the same along the last axis."""
    weights = next((factor for factor in factors if isinstance(factor, Weights)), None)
    others = [factor for factor in factors if factor is not weights]
    if weights is None or not others or weights.features[-1:] != (1,):
        return None
    try:
        score = weights.score.reshaped(weights.features[:-1])
    except Unsupported:
        return None
    return score.node, functools.reduce(lambda a, b: Call("mul", (a, b)), others)


def _weights(edges: Edges, weights: Weights) -> Leaf:
    result = _run(edges, "softmax", weights.score.dtype, weights.score.node)
    return Leaf("entry", result.reshape(edges.count, *weights.features))


def _run(edges: Edges, kind: str, dtype: Any, *trees: Node) -> Any:
    """Run the formula of this kind. Operands are passed at every call, so only the trees' form is cached."""
    matrix = edges.matrix()
    edges.kernels.add("sorted")
    resolve = functools.cache(lambda leaf: _weights(edges, leaf) if isinstance(leaf, Weights) else leaf)
    names: dict[tuple[int, Leaf], str] = {}
    forms = [_form(map_leaves(tree, resolve), number, names) for number, tree in enumerate(trees)]
    operands = {}
    for (_, leaf), name in names.items():
        operands[name] = edges.safe_to_save(leaf.current().to(dtype))
    operator, order = _operator(kind, *forms)
    return matrix.apply(operator, None, *(operands[name] for name in order))


def _form(node: Any, tree: int, names: dict[tuple[int, Leaf], str]) -> Hashable:
    """Return a tree as nested tuples, and name its leaves. Two trees of a formula share no name."""
    if isinstance(node, Call):
        return node.function, *(_form(arg, tree, names) for arg in node.args)
    if not isinstance(node, Leaf):
        return node
    name = names.setdefault((tree, node), f"operand {len(names)}")
    return "operand", name, node.index


@functools.lru_cache(maxsize=256)
def _operator(kind: str, *forms: Any) -> tuple[str, list[str]]:
    terms = [_term(form) for form in forms]
    formula: Formula
    if kind == "softmax":
        formula = Softmax(*terms)
    elif kind in ("per_entry", "summed"):
        formula = PerEntry(terms[0].sum() if kind == "summed" else terms[0])
    else:
        formula = gspmm.function(terms[0], message="copy", reduce=kind)
    op, order = operator_for(formula)
    return op.json, order


def _term(form: Any) -> Any:
    if not isinstance(form, tuple):
        return form
    function, *args = form
    return Operand(*args) if function == "operand" else _FUNCTIONS[function](*map(_term, args))
