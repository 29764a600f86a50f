"""Filters that choose the workloads of a query."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from sqlalchemy import Connection, Row, select

from autosparse.errors import InputError
from autosparse.records.rows import NUMERIC_FEATURES, is_workload
from autosparse.records.schema import workloads
from autosparse.schedule.pin import Pin

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt, "=": operator.eq}

Condition = Callable[[Mapping[str, Any]], bool]


@dataclass(frozen=True)
class Selection:
    """The filters of a query. A workload must pass all of them."""

    key: Mapping[str, object] = field(default_factory=dict)  # required column values; None matches any
    pin: Pin = field(default_factory=Pin)
    params: Mapping[str, Any] = field(default_factory=dict)
    name: str = "*"  # a glob
    device: str = ""  # a part of its name
    conditions: Sequence[Condition] = ()  # on the features

    def rows(self, connection: Connection) -> list[Row[Any]]:
        query = select(workloads).filter_by(**{name: v for name, v in self.key.items() if v is not None})
        rows = connection.execute(query.order_by(*workloads.c["name", "op", "width", "dtype", "id"])).all()
        return [row for row in rows if is_workload(row) and self._admits(row)]

    def _admits(self, row: Row[Any]) -> bool:
        return (
            (row.name == self.name or fnmatchcase(row.name, self.name))
            and self.device.casefold() in row.device.casefold()
            and all(_matches(row.params.get(name), value) for name, value in self.params.items())
            and all(condition(row.features) for condition in self.conditions)
        )


def condition(text: str) -> Condition:
    """Parse a `where` filter into a test of a matrix's features.

    >>> condition("100 <= nnz < 1e3")({"nnz": 100}), condition("density>0.5")({"density": 0.1})
    (True, False)
    """
    parts = [part.strip() for part in re.split("(<=|>=|<|>|=)=?", str(text))]
    terms, signs = parts[::2], parts[1::2]
    try:
        numbers = {term: float(term) for term in terms if term not in NUMERIC_FEATURES}
    except ValueError:
        numbers = {}
    if not numbers or numbers.keys() >= set(terms):
        raise InputError(
            f"where must compare a feature with a number, as in density<0.01, got {text!r}: "
            f"the features are {', '.join(NUMERIC_FEATURES)}"
        )

    def holds(features: Mapping[str, Any]) -> bool:
        values = [numbers[term] if term in numbers else features[term] for term in terms]
        return all(_COMPARISONS[sign](a, b) for sign, a, b in zip(signs, values, values[1:], strict=False))

    return holds


def _matches(logged: Any, wanted: Any) -> bool:
    """Return whether a logged parameter matches.

    Shapes are logged as lists, and a wanted None is any size.
    """
    if not isinstance(logged, list):
        return logged == wanted
    sizes = wanted if isinstance(wanted, list | tuple) else [wanted]
    return len(sizes) == len(logged) and all(n in (None, size) for n, size in zip(sizes, logged, strict=True))
