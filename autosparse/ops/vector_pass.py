"""One pass over vectors of the same length, which updates some of them and sums some products."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from autosparse.ops.terms import Operand, Term, at_row


@dataclass(frozen=True)
class VectorPass:
    """The terms to store and to sum for each element. All read the vectors as they were before the pass."""

    stores: dict[str, Term]
    sums: tuple[Term, ...]
    vectors: tuple[str, ...]
    numbers: tuple[str, ...]  # the formula's own parameters come first

    @classmethod
    def trace(
        cls, formula: Callable[..., Any], names: Mapping[str, str], numbers: Collection[str]
    ) -> VectorPass:
        """Trace `formula(v, *numbers)`, which reads and assigns attributes of `v` and returns terms to sum.

        `names` maps each attribute to its vector or number, so that two may stand for the same.

        >>> def step(v, alpha):
        ...     v.r -= alpha * v.q
        ...     return [v.r * v.z]
        >>> VectorPass.trace(step, {"r": "r", "z": "r", "q": "q"}, ()).vectors
        ('r', 'q')
        """
        parameters = list(inspect.signature(formula).parameters)[1:]
        read: dict[str, Term] = {}
        stores: dict[str, Term] = {}

        class Vectors:
            def __getattr__(self, attribute: str) -> Term:
                if (name := names[attribute]) in stores:
                    return stores[name]
                return read.setdefault(name, Operand(name, "kernel") if name in numbers else at_row(name))

            def __setattr__(self, attribute: str, term: Term) -> None:
                stores[names[attribute]] = term

        sums = formula(Vectors(), *(Operand(name, "kernel") for name in parameters))
        vectors = tuple(name for name in read | stores if name not in numbers)
        return cls(stores, tuple(sums or ()), vectors, (*parameters, *(n for n in read if n in numbers)))
