"""A solver's vectors, and the passes that have been prepared on them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from autosparse.backends.cpu.vector_pass import BoundPass, Product
from autosparse.hardware.threads import thread_limit
from autosparse.linalg.matrix import SolverMatrix
from autosparse.ops.vector_pass import VectorPass
from autosparse.runtime.arrays import aligned_empty

Formula = Callable[..., Any]


class Vectors:
    """Named vectors of one length and dtype. A name may also stand for a number, or for another's vector."""

    def __init__(self, matrix: SolverMatrix) -> None:
        self._matrix = matrix
        self._values: dict[str, Any] = {}
        self._names: dict[str, str] = {}
        self._passes: dict[Formula, BoundPass] = {}
        self._products: dict[Formula, tuple[Any, BoundPass]] = {}  # each with the kernel that it runs

    def __getitem__(self, name: str) -> np.ndarray:
        return self._values[self._names[name]]

    def add(self, name: str, elements: Any = 0) -> np.ndarray:
        vector = self._values[name] = aligned_empty((self._matrix.size,), self._matrix.dtype)
        vector[:], self._names[name] = elements, name
        return vector

    def add_number(self, name: str, number: float) -> None:
        self._values[name], self._names[name] = number, name

    def add_alias(self, name: str, other: str) -> None:
        self._names[name] = other

    def run(self, formula: Formula, *numbers: float) -> np.ndarray:
        """Run a formula's pass, and return its sums."""
        if (bound := self._passes.get(formula)) is None:
            bound = self._passes[formula] = self._bind(formula, None)
        return bound(*numbers)

    def multiply(self, result: str, operand: str, formula: Formula) -> np.ndarray:
        """Multiply by the matrix, and run a formula that leaves the operand as it is in the same pass."""
        kernel, bound = self._products.get(formula, (None, None))
        if bound is None or kernel is not self._matrix.kernel:
            bound = self._bind(formula, Product(self._matrix.kernel, self._names[operand], result))
            self._products[formula] = self._matrix.kernel, bound
        return bound()

    def _bind(self, formula: Formula, product: Product | None) -> BoundPass:
        numbers = [name for name, value in self._values.items() if not isinstance(value, np.ndarray)]
        traced = VectorPass.trace(formula, self._names, numbers)
        return BoundPass(traced, self._values, thread_limit(None), product)
