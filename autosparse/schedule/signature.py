"""An operator with its operands' feature shapes and dtypes: a workload without its matrix and machine."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from autosparse import dtypes
from autosparse.concurrency.lazy import cached_property
from autosparse.dtypes import Precision
from autosparse.errors import InputError, InputTypeError
from autosparse.matrix.pattern import MAX_SIZE
from autosparse.ops import Operator, operator_named
from autosparse.ops.formulas import Shape
from autosparse.ops.iteration import IterationSpace
from autosparse.ops.routines import computing_dtype
from autosparse.ops.terms import VALUE, Operand

Sizes = tuple[int | None, ...]  # None is any size

NOMINAL_WIDTH, NOMINAL_HEADS = 64, 4  # a kernel for any width is tuned at these sizes


@dataclass(frozen=True)
class Signature:
    """An operator, the feature shapes of its arrays, and the dtypes that it computes in."""

    op: Operator
    shapes: tuple[tuple[str, Sizes], ...]  # the features of each operand, and of values that are not packed
    precision: Precision

    @staticmethod
    def of(op: Operator, features: Mapping[str, Sizes], values: Shape, precision: Precision) -> Signature:
        """Check and return a signature. `values` are the feature axes of the matrix's own values."""
        if op.reads_values and (values or not op.formula.combines):
            if values and op.formula.has_batch_axes:
                raise InputError(
                    f"A must have one number for each entry in {op.label}, got features {values}"
                )
            features = {**features, VALUE.name: values}
        return _checked(op, tuple(features.items()), precision)

    @staticmethod
    def structural(name: str) -> Signature:
        """Return the one signature of an operator that moves entries, whatever its values and parameters."""
        return _checked(operator_named(name).bind(0), (), Precision.of(np.dtype(np.float32)))

    @staticmethod
    def routine(op: Operator, result: np.dtype, width: int = 1) -> Signature:
        """Return the signature of a routine whose caller gets this dtype."""
        shapes = tuple((operand.name, (width,)) for operand in op.operands)
        return _checked(op, shapes, Precision.of(computing_dtype(result)))

    @property
    def dtype(self) -> np.dtype:
        """The operands' dtype, by which the log and users name a kernel."""
        return self.precision.operands

    @cached_property
    def symbolic(self) -> bool:
        """Whether any size is left open until the call."""
        return any(None in shape for _, shape in self.shapes)

    @cached_property
    def nominal(self) -> dict[str, Shape]:
        """The feature shapes, with the size of the values' matching axis or a typical size for each None."""
        values = dict(self.shapes).get(VALUE.name, ()) if VALUE.name in self.op.formula.spread else ()

        def size(back: int) -> int:
            known = values[-back] if back <= len(values) else 1
            if known and known != 1:
                return known
            return NOMINAL_WIDTH if back == 1 else NOMINAL_HEADS

        return {
            name: tuple(size(len(shape) - at) if n is None else n for at, n in enumerate(shape))
            for name, shape in self.shapes
        }

    @cached_property
    def iteration(self) -> IterationSpace:
        return self.iteration_at(self.nominal)

    def iteration_at(self, features: Mapping[str, Shape]) -> IterationSpace:
        parts = (2,) if self.dtype.kind == "c" else ()  # the real and imaginary parts are an axis
        return IterationSpace.of(self.op.formula, {name: shape + parts for name, shape in features.items()})

    @cached_property
    def result_features(self) -> Shape:
        return self.op.formula.result_features(self.nominal)

    @cached_property
    def width(self) -> int | None:
        """The size of the first operand's last feature axis, or 1 if it has none."""
        features = self.shapes[0][1] if self.shapes else ()
        return features[-1] if features else 1

    @cached_property
    def params(self) -> dict[str, Any]:
        """The operator's parameters, and the shapes and dtypes that `width` and `dtype` do not imply."""
        required = self.op.operands[: self.op.required]
        usual = {VALUE.name: (), **{operand.name: _features(operand, (self.width,)) for operand in required}}
        shapes = {name: list(shape) for name, shape in self.shapes if usual.get(name) != shape}
        parts = zip(Precision._fields, self.precision, Precision.of(self.dtype), strict=True)
        unusual = {f"{part} dtype": dtype.name for part, dtype, plain in parts if dtype != plain}
        return {**self.op.params, **shapes, **unusual}

    @cached_property
    def packs_values(self) -> bool:
        """Whether the values are laid out with the indices. Otherwise they are read by entry number."""
        return self.op.reads_values and VALUE.name not in dict(self.shapes)

    @cached_property
    def is_product(self) -> bool:
        return self.packs_values and self.op.formula.is_product

    @cached_property
    def has_zero(self) -> bool:
        """Whether padding can hold a value that changes no result, and so need not be told from entries."""
        return self.packs_values and self.op.formula.zero is not None

    @cached_property
    def vector_operand(self) -> bool:
        """Whether SIMD vectors run over entries, because there are no features to run over."""
        is_semiring = self.op.formula.is_semiring and VALUE.name not in dict(self.shapes)
        return is_semiring and self.iteration.size <= 1 and not self.symbolic

    @cached_property
    def transposed(self) -> bool:
        return self.op.formula.features_first and not self.vector_operand

    def with_precision(self, precision: Precision) -> Signature:
        return _checked(self.op, self.shapes, precision)

    def require(self, features: Mapping[str, Shape], given: Mapping[str, np.dtype]) -> None:
        """Refuse operands that this signature's kernel was not made for."""
        for name, got in features.items():
            wanted = dict(self.shapes).get(name, (None,))
            fits = len(got) == len(wanted) and all(
                n in (None, size) for n, size in zip(wanted, got, strict=True)
            )
            if not fits and wanted != (None,):
                raise InputError(f"{name} must have features of shape {wanted} for this kernel, got {got}")
            if dtypes.promote([given[name], self.dtype]) != self.dtype:
                raise InputTypeError(
                    f"{name} must be {self.dtype} for this kernel, got {given[name]}: "
                    f"convert {name}, or give dtype= to tune or compile"
                )

    def any_width(self) -> Signature:
        """Return the signature of the kernel that serves this and other widths, or else this one."""
        if self.iteration.size <= 1 or self.symbolic:
            return self
        features = {operand.name: _features(operand, (None,)) for operand in self.op.operands}
        values = self.nominal.get(VALUE.name, ())
        own = {operand.name: self.nominal[operand.name] for operand in self.op.operands}
        return Signature.of(self.op, features, values, self.precision).serving(self.op, own, values)

    def serving(self, op: Operator, features: Mapping[str, Shape], values: Shape) -> Signature:
        """Return the signature that serves a call, which may have other optional operands or more axes."""
        if self.symbolic:
            axes = len(Signature.of(op, features, values, self.precision).iteration.padded().extents)
            if axes == len(self.iteration.padded().extents):
                any_width = {operand.name: _features(operand, (None,)) for operand in op.operands}
                return self if op == self.op else Signature.of(op, any_width, values, self.precision)
        return Signature.of(op, features, values, self.precision)


@functools.lru_cache(maxsize=256)
def _checked(op: Operator, shapes: tuple[tuple[str, Sizes], ...], precision: Precision) -> Signature:
    """Check and return a signature. Equal signatures are one object, so properties are computed once."""
    signature, allowed = Signature(op, shapes, precision), list(dtypes.FLOATS)
    if op.formula.keeps_integers:
        allowed.append("int64")
    if op.formula.takes_complex and signature.packs_values:
        allowed += dtypes.COMPLEX
    if signature.dtype.name not in allowed:
        raise InputTypeError(
            f"the operands' dtype must be one of {', '.join(allowed)} for {op.label}, got {signature.dtype}"
        )
    signature.iteration  # noqa: B018 (refuses shapes that do not broadcast)
    return signature


def requested(name: str, width: Any, params: Mapping[str, Any]) -> tuple[Operator, dict[str, Sizes]]:
    """Return the operator and the feature shapes that `tune`, `compile` or `best` is asked for.

    `width` and `heads` apply to all operands. A parameter with an operand's name gives that operand's own
    shape, or is True to say only that an optional operand will be passed.
    """
    definition, params = operator_named(name), dict(params)
    heads = None if "heads" in definition.defaults else params.pop("heads", None)
    heads = () if heads is None else _sizes("heads", heads)
    common = _sizes("width", width)
    own = {}
    for operand in definition.operands:
        shape = params.pop(operand.name, None)
        if shape is not None and shape is not False:
            own[operand.name] = shape
    count = max([definition.required, *(n + 1 for n, o in enumerate(definition.operands) if o.name in own)])
    op = definition.bind(count, **params)
    if op.operands and all(operand.scalar for operand in op.operands) and width not in (None, 1):
        raise InputError(f"{name} works on a vector, so it takes no width; got {width!r}")
    features = {}
    for operand in op.operands:
        shape = own.get(operand.name, True)
        features[operand.name] = _features(
            operand, heads + common if shape is True else _sizes(operand.name, shape)
        )
        if op.formula.features_first and len(features[operand.name]) > 1:
            raise InputError(f"width must be one number for {name}: the product of the leading axes")
    if heads and op.reads_values and not op.operands:
        features[VALUE.name] = heads
    return op, features


def precision_for(result: np.dtype) -> Precision:
    """Return the precision of a kernel whose caller gets this dtype. Integers wrap around as int64 does."""
    return Precision.of(np.dtype(np.int64) if dtypes.is_integer(result) else result)


def _features(operand: Operand, shape: Sizes) -> Sizes:
    return () if operand.scalar or operand.index == "cell" else shape


def _sizes(name: str, given: Any) -> Sizes:
    sizes = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not all(n is None or (isinstance(n, Integral) and 0 <= int(n) <= MAX_SIZE) for n in sizes):
        shown = type(given).__name__ if hasattr(given, "shape") else repr(given)
        raise InputError(f"{name} must be a size, a tuple of sizes or None; got {shown}")
    return tuple(n if n is None else int(n) for n in sizes)
