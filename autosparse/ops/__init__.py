"""The operators, one to a file. Each states its math once, for every format and target."""

from autosparse.errors import InputError
from autosparse.ops.base import Operator
from autosparse.ops.spmm import Spmm
from autosparse.ops.spmv import Spmv

OPERATORS: dict[str, Operator] = {op.name: op for op in (Spmm(), Spmv())}


def operator_named(name: str) -> Operator:
    if not isinstance(name, str) or name not in OPERATORS:
        raise InputError(f"unknown operator {name!r}: choose from {', '.join(OPERATORS)}")
    return OPERATORS[name]
