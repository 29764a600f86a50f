"""A pass over vectors as a CPU kernel: on its own, or after each chunk of a product with a vector."""

from __future__ import annotations

from collections.abc import Mapping
from operator import add
from typing import Any

from autosparse.backends.codegen.compiler import T, function
from autosparse.backends.codegen.ir import Array, Expr, Register, constant, let, pick, splat, tree
from autosparse.backends.cpu.codegen import reduction
from autosparse.backends.cpu.codegen.arithmetic import Arithmetic
from autosparse.backends.cpu.codegen.builder import CpuBuilder
from autosparse.backends.cpu.codegen.kernel import intrinsics
from autosparse.backends.cpu.codegen.views import rolled_loop
from autosparse.backends.cpu.vector_pass import SUMS_PER_TASK, VectorPassSpec
from autosparse.ops.iteration import RESULT

_UNROLL = 2  # vectors in a step, each with sums of its own


def generate(spec: VectorPassSpec) -> dict[str, Any]:
    def body() -> None:
        if spec.product:
            builder = CpuBuilder(spec.product)
            task, bounds = builder.chunk, builder.own["bounds"]
            shared = [builder.dense[spec.product.operands[0].name], builder.dense[RESULT]]
        else:
            task, _ = T.arg("task", T.int64()), T.arg("thread", T.int64())
            bounds, shared = Array.argument("bounds", "int64"), []
        vectors = dict(zip(spec.shared, shared, strict=True))
        vectors |= {name: Array.argument(f"vector_{name}", spec.dtype) for name in spec.own_vectors}
        numbers, sums = Array.argument("numbers", spec.dtype), Array.argument("sums", "float64")
        with intrinsics():
            if spec.product:  # after which the chunk's rows are complete, and still in the cache
                reduction.emit(builder)
            _emit_pass(spec, vectors, numbers, sums + task * SUMS_PER_TASK, bounds + task)
            T.Return(T.int64(0))

    return {"task": function("task", body)}


def _emit_pass(
    spec: VectorPassSpec, vectors: dict[str, Array], given: Array, sums: Array, span: Array
) -> None:
    numbers = {name: let(given.load(n)) for n, name in enumerate(spec.formula.numbers)}
    first = let(span[0])
    count, step = let(span[1] - first), _UNROLL * spec.lanes
    wide, rest = [_Sums(spec, spec.lanes) for _ in range(_UNROLL)], _Sums(spec, 1)
    for n in rolled_loop(count // step):
        for part, each in enumerate(wide):
            each.update(vectors, numbers, first + n * step + part * spec.lanes)
    for n in rolled_loop(count % step):
        rest.update(vectors, numbers, first + count // step * step + n)
    for n, last in enumerate(rest.registers):
        total = let(tree(add, [each.registers[n].value for each in wide]))
        lanes = [pick(total, spec.lanes, [lane]) for lane in range(spec.lanes)]
        sums.store(T.cast(tree(add, lanes) + last.value, "float64"), n)


class _Sums:
    """A register for each of the formula's sums."""

    def __init__(self, spec: VectorPassSpec, lanes: int) -> None:
        self._formula, self._lanes, self._arithmetic = spec.formula, lanes, Arithmetic(spec.dtype, lanes)
        self.registers = [
            Register(spec.dtype, lanes, constant(0, spec.dtype, lanes)) for _ in spec.formula.sums
        ]

    def update(self, vectors: Mapping[str, Array], numbers: Mapping[str, Expr], at: Expr) -> None:
        """Emit the formula for the elements from `at` on."""
        known = {name: splat(number, self._lanes) for name, number in numbers.items()}
        known |= {name: let(vectors[name].load(at, self._lanes)) for name in self._formula.vectors}
        for term, register in zip(self._formula.sums, self.registers, strict=True):
            register.set(register.value + self._arithmetic.evaluate(term, lambda o: known[o.name]))
        for name, term in self._formula.stores.items():
            vectors[name].store(self._arithmetic.evaluate(term, lambda o: known[o.name]), at, self._lanes)
