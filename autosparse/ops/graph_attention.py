"""The attention of graph attention networks. It is not registered: only accelerated layers call it."""

from typing import Any

import numpy as np

from autosparse.ops.formulas import Softmax
from autosparse.ops.registry import Definition
from autosparse.ops.terms import at_column, at_entry, at_row


def graph_attention(
    own: Any, source: Any, penalty: Any, X: Any, keep: Any = None, *, slope: float
) -> Softmax:
    """Sum X, weighted by the softmax of a leaky ReLU plus a penalty. `keep` has dropout's factors."""
    score = own + source
    return Softmax(np.where(score > 0, score, slope * score) + penalty, X if keep is None else keep * X)


GRAPH_ATTENTION = Definition(
    graph_attention,
    (at_row("own"), at_column("source"), at_entry("penalty"), at_column("X"), at_entry("keep")),
    None,
)
