"""Reading a product's packed values, plain or coded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Array, Expr, branch, let, splat, vector_type
from autosparse.backends.cpu.codegen.builder import CpuBuilder
from autosparse.backends.cpu.codegen.lookup import look_up
from autosparse.backends.cpu.plan import CpuSpec
from autosparse.matrix.codings import TABLE_SIZE
from autosparse.ops.terms import VALUE


@dataclass(frozen=True)
class ValueReader:
    """Loads vectors of values from `stored`, which has the values or their codes, or is None."""

    spec: CpuSpec
    stored: Array | None
    table: Array | None = None
    scale: Expr = None

    def load(self, slot: Expr, lanes: int) -> Expr:
        if self.stored is None:
            return splat(self.scale, lanes)
        if self.table is not None:
            return look_up(self.spec.device, self.table, TABLE_SIZE, self.stored + slot, lanes)
        values = T.cast(self.stored.load(slot, lanes), vector_type(self.spec.accumulator, lanes))
        return values if self.scale is None else values * splat(self.scale, lanes)


def value_readers(builder: CpuBuilder) -> Iterator[ValueReader]:
    """Yield the reader of the values. With a coding, the caller's loop body is emitted twice.

    Values that lack the coding's trait are passed plain to the same kernel, so they never wait for a build.
    """
    spec = builder.spec
    if not spec.coding:
        yield ValueReader(spec, builder.own.get(VALUE.name))
        return
    table, codes = builder.own["table"], builder.own.get("codes")
    for is_coded in branch(builder.own["is_coded"][0] > 0):
        if not is_coded:
            yield ValueReader(spec, builder.values)
        elif spec.coding == "table":
            yield ValueReader(spec, codes, table=table)
        else:
            is_scaled = codes is None or "int" in codes.dtype
            yield ValueReader(spec, codes, scale=let(table.load()) if is_scaled else None)
