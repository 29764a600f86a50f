"""The operators, one to a file. Each states its math once, for every format and target."""

from autosparse.ops import (
    add,
    attention,
    fill_empty_rows,
    gsddmm,
    gspmm,
    linear,
    reshape,
    sddmm,
    segment,
    softmax,
    spmm,
    spmv,
    transpose,
)
from autosparse.ops.registry import OPERATORS, Operator, operator_named

__all__ = [
    "OPERATORS",
    "Operator",
    "add",
    "attention",
    "fill_empty_rows",
    "gsddmm",
    "gspmm",
    "linear",
    "operator_named",
    "reshape",
    "sddmm",
    "segment",
    "softmax",
    "spmm",
    "spmv",
    "transpose",
]
