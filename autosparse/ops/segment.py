"""Sums of chosen rows of `data`, as in TensorFlow. As a matrix, each segment is a row of its indices."""

import numpy as np

from autosparse.ops.formulas import Reduction
from autosparse.ops.gspmm import mean
from autosparse.ops.registry import operator
from autosparse.ops.terms import Term, at_column


@operator(at_column("data"))
def segment_sum(data: Term) -> Reduction:
    return Reduction(data)


@operator(at_column("data"))
def segment_mean(data: Term) -> Reduction:
    return Reduction(data, finish=mean)


@operator(at_column("data"))
def segment_sqrt_n(data: Term) -> Reduction:
    return Reduction(data, finish=lambda total, count: mean(total, np.sqrt(count)))
