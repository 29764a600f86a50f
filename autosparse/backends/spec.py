"""The part of a kernel's description that every code generator shares."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from autosparse.dtypes import name_of, numpy_dtype
from autosparse.formats.base import FormatShape
from autosparse.ops.formulas import Formula
from autosparse.ops.iteration import IterationSpace
from autosparse.ops.terms import Operand
from autosparse.schedule.partial_config import PartialConfig


@dataclass(frozen=True, kw_only=True)
class KernelSpec:
    """A spec holds all that decides a kernel's code, and its repr is the key of the kernel cache.

    It holds nothing of a matrix, so matrices share kernels.
    """

    text: str  # the operator's
    formula: Formula = field(compare=False, repr=False)
    operands: tuple[Operand, ...] = field(compare=False, repr=False)
    format: FormatShape
    values_dtype: str
    operand_dtype: str
    accumulator: str
    result_dtype: str
    iteration: IterationSpace
    unroll: int
    packs_values: bool  # whether the values lie beside the indices. If not, they are read by entry number
    maps_entries: bool  # whether a table gives each slot's entry number. If not, the two are equal

    @staticmethod
    def shared_fields(partial_config: PartialConfig) -> dict[str, Any]:
        """Return the fields that follow from the signature and the format alone."""
        signature = partial_config.signature
        values, operands, accumulator, result = map(name_of, signature.precision)
        return {
            "text": signature.op.text,
            "formula": signature.op.formula,
            "operands": signature.op.operands,
            "format": partial_config.format.shape,
            "values_dtype": values,
            "operand_dtype": operands,
            "accumulator": accumulator,
            "result_dtype": result,
            "unroll": partial_config.chosen.get("unroll", 1),
        }

    @property
    def is_complex(self) -> bool:
        return self.operand_dtype.startswith("complex")

    @property
    def components(self) -> int:
        """The real numbers in one element of an operand."""
        return 2 if self.is_complex else 1

    @property
    def itemsize(self) -> int:
        """The bytes of one real number in an operand."""
        return numpy_dtype(self.operand_dtype).itemsize // self.components
