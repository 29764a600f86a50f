"""The attention of graph attention networks, forward and backward. Only the torch ops call it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from autosparse.ops.formulas import Formula, PerEntry, Reduction, Softmax
from autosparse.ops.registry import Definition
from autosparse.ops.terms import Operand, at_column, at_entry, at_row

_OWN, _SOURCE, _X, _KEEP = at_row("own"), at_column("source"), at_column("X"), at_entry("keep")


def _unlisted(*operands: Operand) -> Callable[[Callable[..., Formula]], Definition]:
    return lambda function: Definition(function, operands, None)


def _leaky(x: Any, slope: float) -> Any:
    return np.where(x > 0, x, slope * x)


@_unlisted(_OWN, _SOURCE, _X, _KEEP)
def graph_attention(own: Any, source: Any, X: Any, keep: Any = None, *, slope: float) -> Formula:
    """`keep` is dropout's factor for each weight."""
    return Softmax(_leaky(own + source, slope), X if keep is None else keep * X)


@_unlisted(_OWN, _SOURCE)
def graph_attention_weights(own: Any, source: Any, *, slope: float) -> Formula:
    return Softmax(_leaky(own + source, slope))


@_unlisted(_OWN, _SOURCE, at_row("mean"), at_entry("weight"), at_entry("dot"), _KEEP)
def graph_attention_scores(
    own: Any, source: Any, mean: Any, weight: Any, dot: Any, keep: Any = 1, *, slope: float
) -> Formula:
    """The gradient of `own + source`. `dot` is that of a kept weight, and `mean` its weighted mean."""
    return PerEntry(weight * (keep * dot - mean) * np.where(own + source > 0, 1, slope))


@_unlisted(at_column("G"), at_entry("weight"), _KEEP)
def graph_attention_sources(G: Any, weight: Any, keep: Any = None) -> Formula:
    """The gradient of X, on the transpose."""
    return Reduction((weight if keep is None else weight * keep) * G)


@_unlisted(at_entry("E"))
def entry_sums(E: Any) -> Formula:
    return Reduction(E)
