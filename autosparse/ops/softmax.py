"""The softmax of each row's stored entries."""

from autosparse.ops.formulas import Softmax
from autosparse.ops.registry import operator
from autosparse.ops.terms import VALUE


@operator()
def softmax() -> Softmax:
    return Softmax(VALUE)
