"""What the passes of the routines are written in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.resources import files
from types import SimpleNamespace
from typing import Any

import numpy as np

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import HELD_AS, Array, Expr, Register, constant, i64, let
from autosparse.backends.codegen.pass_builder import PassBuilder
from autosparse.backends.cpu.codegen.views import rolled_loop
from autosparse.dtypes import COMPLEX


def emit(name: str, builder: PassBuilder, given: Mapping[str, Any]) -> Expr:
    """Emit the pass of this name. It gets the builder, and its options and arguments as attributes."""
    module, function = name.split(".")
    generate = getattr(import_module(f"{__package__}.{module}"), function)
    texts = (files(__package__).joinpath(file).read_text() for file in ("intrinsics.ll", "routines.ll"))
    result = builder.variable(0)
    with T.attr(0, "pragma_import_llvm", "".join(texts)):
        if (returned := generate(builder, SimpleNamespace(**given))) is not None:
            result.set(returned)
    return result.value


def between(start: Expr, stop: Expr) -> Iterator[Expr]:
    first = let(start)
    for n in rolled_loop(let(stop - first)):
        yield first + n


def places(pointers: Array, row: Expr) -> Iterator[Expr]:
    """Loop over the places of a row's entries."""
    return between(pointers[row], pointers[row + 1])


def draw_turn(counter: Array) -> Expr:
    """Return the next number of a counter that threads share.

    Turns are drawn in order, so a thread that waits for an earlier one waits for a thread at work.
    """
    return T.call_extern("int64", "fetch_and_add", counter.address(), i64(1))


def announce(counter: Array, amount: Expr) -> None:
    """Add to a counter. A thread that waits for it then sees all that this one has written."""
    T.evaluate(T.call_extern("int64", "fetch_and_add", counter.address(), i64(amount)))


def wait_for(counter: Array, least: Expr) -> None:
    T.evaluate(T.call_extern("int32", "wait_for", counter.address(), i64(least)))


@dataclass(frozen=True)
class Complex:
    """A complex number in generated code, which the functions here take as they take a real one."""

    real: Expr
    imag: Expr

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        return Complex(
            self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real
        )


Number = Any  # an expression, or a `Complex`


def load(array: Array, at: Expr, lanes: int = 1) -> Number:
    """Load a number, here and once. Only real ones come in vectors."""
    if array.dtype not in COMPLEX:
        return let(array.load(at, lanes))
    return Complex(*(let(array.load(array.start + 2 * at + part)) for part in (0, 1)))


def store(array: Array, at: Expr, number: Number, lanes: int = 1) -> None:
    if array.dtype not in COMPLEX:
        array.store(number, at, lanes)
        return
    for part, value in enumerate([let(number.real), let(number.imag)]):
        array.store(value, array.start + 2 * at + part)


def unfused(product: Number) -> Number:
    """Return a product that is rounded before anything is added to it."""
    if isinstance(product, Complex):
        return Complex(unfused(product.real), unfused(product.imag))
    dtype = str(product.ty.dtype)
    return T.call_llvm_intrin(dtype, "llvm.arithmetic.fence", product) if "float" in dtype else product


def masked(number: Number, mask: Expr) -> Number:
    """Return the number if all of the mask's bits are set, and zero if none is, without a branch."""
    if isinstance(number, Complex):
        return Complex(masked(number.real, mask), masked(number.imag, mask))
    dtype = str(number.ty.dtype)
    integer = f"int{8 * np.dtype(dtype).itemsize}"
    return T.reinterpret(dtype, T.reinterpret(integer, number) & T.cast(mask, integer))


def zero(dtype: str, lanes: int = 1) -> Number:
    return Complex(*[zero(HELD_AS[dtype])] * 2) if dtype in COMPLEX else constant(0, dtype, lanes)


def is_zero(number: Number) -> Expr:
    if isinstance(number, Complex):
        return T.And(is_zero(number.real), is_zero(number.imag))
    return T.EQ(number, zero(str(number.ty.dtype)))


class Total:
    """A variable that holds a number."""

    def __init__(self, dtype: str, start: Number, lanes: int = 1) -> None:
        self._parts = [Register(HELD_AS.get(dtype, dtype), lanes) for _ in range(1 + (dtype in COMPLEX))]
        self.set(start)

    @property
    def value(self) -> Number:
        parts = [part.value for part in self._parts]
        return Complex(*parts) if len(parts) == 2 else parts[0]

    def set(self, number: Number) -> None:
        values = [let(number.real), let(number.imag)] if isinstance(number, Complex) else [number]
        for part, value in zip(self._parts, values, strict=True):
            part.set(value)
