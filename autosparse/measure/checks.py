"""Random operands for a workload, and the check of a candidate's result against the reference."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from autosparse.errors import InputError
from autosparse.hardware.cgroups import memory_limit
from autosparse.matrix.pattern import Pattern
from autosparse.matrix.scales import SCALED
from autosparse.matrix.symmetry import mirror_entries
from autosparse.measure.reference import reference
from autosparse.ops.structural import Structural
from autosparse.ops.terms import VALUE
from autosparse.runtime.arrays import aligned_empty, for_kernel
from autosparse.schedule.workload import Workload

_ROUNDINGS = 16  # a result may be off by this many rounding errors, times the root of its row's length


class WrongAnswer(Exception):
    """A kernel's result is not the reference's."""


def require_room(workload: Workload) -> None:
    """Raise `InputError` if the operands and results would not fit in this machine's memory."""
    shapes = [*workload.operand_shapes.values(), *[workload.result_shape] * 3]
    needed = sum(map(math.prod, shapes)) * workload.dtype.itemsize
    if needed > (memory := memory_limit()):
        raise InputError(
            f"tuning {workload.op.name} to a result of shape {workload.result_shape} needs "
            f"{needed / 2**30:,.0f} GiB of memory, and this machine has {memory / 2**30:,.0f}"
        )


class Check:
    """Test operands for a workload, with the result that a candidate must give.

    Where a formula only adds and multiplies, the operands are small integers, whose sums are exact. A
    candidate must then match the reference to the bit, which shows even one entry lost from a row of a
    million. Any other formula must match within rounding.
    """

    def __init__(self, workload: Workload, seed: int) -> None:
        rng, formula = np.random.default_rng(seed), workload.op.formula
        self._workload, self._exact = workload, formula.keeps_integers and _has_small_terms(workload)
        values = (workload.pattern.nnz, *workload.signature.nominal.get(VALUE.name, ()))
        shapes = {**workload.operand_shapes, VALUE.name: values}
        self.arrays = {name: self._random(rng, shape) for name, shape in shapes.items()}
        self.values = self.arrays[VALUE.name]
        if workload.coding == "equal":  # small odd numbers have every other coding's trait
            self.values[...] = self.values[0]
        elif workload.coding == SCALED:
            self.values[...] = self._random(rng, workload.pattern.shape[1:])[workload.pattern.coords()[1]]
        elif workload.coding == "table":
            self.values[self.values == -15] = 15
        if workload.is_symmetric and (mirrors := mirror_entries(workload.pattern)) is not None:
            self.values[...] = self.values[np.minimum(mirrors, np.arange(len(mirrors), dtype=mirrors.dtype))]
        self.operands = [for_kernel(self.arrays[name], workload.dtype) for name in workload.operand_shapes]
        self._out = aligned_empty(workload.result_shape, workload.precision.result)
        self.out = for_kernel(self._out, workload.precision.result)
        if formula.moves_entries:
            self.sample = cast(Structural, formula).sample(workload.pattern)
            self.expected: Any = _contents(*self.sample.reference(workload.pattern, self.values))
        else:
            self.expected = reference(workload, self.arrays)
            has_nan = not self._exact and (self.expected != self.expected).any()
            if has_nan:  # as from the root or logarithm of a negative number
                for array in self.arrays.values():
                    array[...] = abs(array)
                self.expected = reference(workload, self.arrays)

    def verify(self, call: Callable[[], Any]) -> None:
        """Run the call, and raise `WrongAnswer` unless its result matches."""
        self._out.reshape(-1).view(np.uint8).fill(0xFF)  # NaN
        returned = call()
        if self._workload.op.formula.moves_entries:
            if not all(map(np.array_equal, _contents(*returned), self.expected)):
                raise WrongAnswer("the entries differ from the reference")
        elif wrong := sum(map(self._count_wrong, *map(_batches, (self._out, self.expected)))):
            raise WrongAnswer(f"{wrong} of {self._out.size} elements differ from the reference")

    def _count_wrong(self, result: np.ndarray, expected: np.ndarray) -> int:
        if self._exact:
            return int(np.count_nonzero(result != expected))
        dtype = self._workload.precision.accumulator
        rounding = np.finfo(np.float64 if dtype.kind == "i" else dtype).eps
        error = (
            _ROUNDINGS
            * rounding
            * math.sqrt(self._workload.pattern.longest_row + self._workload.signature.iteration.size)
        )
        relative = error + (2**-7 if self._out.itemsize == 2 else 0)
        with np.errstate(all="ignore"):
            result, expected = result.astype(np.float64), expected.astype(np.float64)
            return int(np.count_nonzero(~np.isclose(result, expected, relative, error, equal_nan=True)))

    def _random(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Return odd numbers from -15 to 15, or sixteenths of them. A zero would hide a mistake."""
        array = aligned_empty(shape, self._workload.dtype)
        for part in (array.real, array.imag) if array.dtype.kind == "c" else (array,):
            part[...] = rng.integers(-16, 16, shape, np.int8) | 1
        if not self._exact and array.dtype.kind != "i":
            array /= 16
        return array


def _has_small_terms(workload: Workload) -> bool:
    """Return whether the formula sums products of at most three numbers."""
    parts = [part for term in workload.op.formula.terms.values() for part in term.parts()]
    return sum(part.function == "multiply" for part in parts) <= 2 and workload.op.formula.adds


def _batches(array: np.ndarray) -> list[np.ndarray]:
    return np.array_split(array.reshape(-1), 1 + array.size // (1 << 18))


def _contents(pattern: Pattern, *arrays: np.ndarray) -> list[Any]:
    return [pattern.indptr, pattern.indices, *pattern.coords(), *arrays]
