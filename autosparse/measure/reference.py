"""Reference results, computed by NumPy and SciPy in double precision. No code is shared with the kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from autosparse.hardware.threads import machine_threads
from autosparse.matrix.pattern import Pattern
from autosparse.ops.formulas import Formula, PerEntry, Reduction, Softmax
from autosparse.ops.terms import COUNT, LEFT, RIGHT, TOTAL, VALUE, Term
from autosparse.schedule.workload import Workload

_BATCH = 1 << 18  # elements, which bounds the memory that this takes


def reference(workload: Workload, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the workload's result in its own dtype. `arrays` holds the operands and the values by name."""
    formula, pattern = workload.op.formula, workload.pattern
    result = np.empty(workload.result_shape, workload.precision.result)
    if formula.fills_cells:
        result[...] = arrays[workload.op.operands[0].name]
        np.add.at(result, pattern.coords(), arrays[VALUE.name])
    elif workload.signature.is_product and len(arrays) == 2 and not formula.finishes:
        _multiply(workload, arrays, result)
    elif result.size:
        _by_rows(workload, arrays, result)
    return result


def scipy_product(workload: Workload, arrays: Mapping[str, np.ndarray]) -> Callable[[], object] | None:
    """Return the same call in SciPy, or None if SciPy has no such call."""
    if (
        workload.op.name not in ("spmv", "spmm")
        or workload.dtype.itemsize < 4
        or len(workload.result_shape) > 2
    ):
        return None
    matrix = workload.pattern.to_scipy(workload.pattern.to_sorted_order(arrays[VALUE.name]))
    return lambda: matrix @ arrays[workload.op.operands[0].name]


def _double(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _multiply(workload: Workload, arrays: Mapping[str, np.ndarray], result: np.ndarray) -> None:
    dense, pattern = arrays[workload.op.operands[0].name], workload.pattern
    if workload.op.formula.features_first:
        dense, result = dense.T, result.T
    else:
        dense, result = (a.reshape(len(a), math.prod(a.shape[1:])) for a in (dense, result))
    matrix = pattern.to_scipy(_double(pattern.to_sorted_order(arrays[VALUE.name])))
    for at in range(0, dense.shape[1], 16):
        result[:, at : at + 16] = matrix @ _double(dense[:, at : at + 16])


def _by_rows(workload: Workload, arrays: Mapping[str, np.ndarray], result: np.ndarray) -> None:
    """Evaluate any formula, a batch of rows at a time on each core."""
    formula, pattern = workload.op.formula, workload.pattern
    if formula.features_first:
        arrays, result = {name: array.T for name, array in arrays.items()}, result.T
    used = {name: array for name, array in arrays.items() if name != VALUE.name or workload.op.reads_values}

    def evaluate(rows: np.ndarray) -> None:
        batch = _Batch(formula, pattern, used, rows)
        value = batch.result()
        value = np.broadcast_to(value, (len(value), *batch.outer, batch.inner, 1))
        result[batch.indices["entry"] if formula.per_entry else rows] = value.reshape(
            len(value), *result.shape[1:]
        )

    batches = _batches(pattern.indptr, _BATCH // max(workload.signature.iteration.size, 1))
    with ThreadPoolExecutor(machine_threads()) as pool:
        list(pool.map(evaluate, batches))


class _Batch:
    """A batch of consecutive rows.

    Its arrays have one element for each entry or row, and the summed axis last.
    """

    def __init__(
        self, formula: Formula, pattern: Pattern, arrays: Mapping[str, np.ndarray], rows: np.ndarray
    ) -> None:
        self._formula, self._arrays, self._rows = formula, arrays, rows
        self._shapes = {name: formula.aligned(name, array.shape[1:]) for name, array in arrays.items()}
        *self.outer, _, self.inner = np.broadcast_shapes((1, 1), *self._shapes.values())
        self._lengths = pattern.indptr[rows + 1] - pattern.indptr[rows]
        self._owner = np.repeat(np.arange(len(rows)), self._lengths)
        places = np.arange(pattern.indptr[rows[0]], pattern.indptr[rows[-1] + 1])
        entries = places if pattern.order is None else pattern.order[places]
        self.indices = {"row": rows[self._owner], "column": pattern.indices[places], "entry": entries}

    def result(self) -> np.ndarray:
        methods: dict[str, Callable[[Any], np.ndarray]] = {
            "reduction": self._reduction,
            "per_entry": self._per_entry,
            "softmax": self._softmax,
        }
        return methods[self._formula.kind](self._formula)

    def _reduction(self, formula: Reduction) -> np.ndarray:
        def combine(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return formula.combine.in_numpy({LEFT.name: left, RIGHT.name: right})

        messages = self._evaluate(formula.message, self.indices)
        total = _fold(combine, formula.start.value, messages, self._lengths)
        count = self._lengths.reshape(-1, *[1] * (total.ndim - 1))
        return self._evaluate(formula.finish, {"row": self._rows}, **{TOTAL.name: total, COUNT.name: count})

    def _per_entry(self, formula: PerEntry) -> np.ndarray:
        return self._evaluate(formula.result, self.indices)

    def _softmax(self, formula: Softmax) -> np.ndarray:
        lengths = self._lengths
        scores = self._evaluate(formula.score, self.indices)
        weights = np.exp(scores - _fold(np.maximum, -math.inf, scores, lengths)[self._owner])
        weights /= _fold(np.add, 0, weights, lengths)[self._owner]
        if formula.message is None:
            return weights
        return _fold(np.add, 0, weights * self._evaluate(formula.message, self.indices), lengths)

    def _evaluate(self, term: Term, indices: Mapping[str, np.ndarray], /, **known: np.ndarray) -> np.ndarray:
        """Evaluate a term, with each operand gathered at the `indices` for its kind of index."""
        least = (len(indices["row"]), *self.outer, 1, 1)
        for name in term.operands.keys() & self._arrays.keys():
            shape = (least[0], *[1] * (len(least) - 1 - len(self._shapes[name])), *self._shapes[name])
            taken = self._arrays[name][indices.get(term.operands[name].index, np.zeros(least[0], int))]
            known[name] = _double(taken).reshape(shape).swapaxes(-1, -2)
        value = term.in_numpy(known)
        return np.broadcast_to(value, np.broadcast_shapes(value.shape, least))


def _batches(indptr: np.ndarray, entries: int) -> Iterator[np.ndarray]:
    """Split the rows into runs of about this many entries."""
    work = indptr + np.arange(len(indptr))
    starts = np.unique(work[:-1].searchsorted(np.arange(0, work[-1], max(entries, 1))))
    return (rows for rows in np.split(np.arange(len(indptr) - 1), starts) if len(rows))


def _fold(
    combine: Callable[..., np.ndarray], identity: float, items: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """Reduce each row's items by combining them in pairs until one is left."""
    totals, filled = np.full((len(lengths), *items.shape[1:]), identity, items.dtype), lengths > 0
    lengths = lengths[filled]
    while len(items) > len(lengths):
        place = np.arange(len(items)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        left = np.flatnonzero(place % 2 == 0)
        lengths, paired = (lengths + 1) // 2, np.append(place, 0)[left + 1] > 0
        items, right = items[left], items[left[paired] + 1]
        items[paired] = combine(items[paired], right)
    totals[filled] = combine(totals[filled], items)
    return totals
