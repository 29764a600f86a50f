"""Reading a vector from a short array at places that are known only as the kernel runs."""

from __future__ import annotations

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Array, Expr, constant, joined, let, vector_type
from autosparse.backends.cpu.permutes import permutes
from autosparse.hardware.devices import Cpu

_SUFFIXES = {"float32": ("ps", "sf", "int32"), "float64": ("pd", "df", "int64")}


def look_up(device: Cpu, table: Array, size: int, places: Array, lanes: int) -> Expr:
    """Return the elements of `table`, which has `size`, at the next `lanes` of the `places`."""
    if not permutes(device, table.dtype, lanes, size):
        return joined([table.load(places[lane]) for lane in range(lanes)], 1)
    pair_suffix, suffix, integer = _SUFFIXES[table.dtype]
    result = vector_type(table.dtype, lanes)
    chosen = let(T.cast(places.load(0, lanes), vector_type(integer, lanes)))
    parts = [table.load(start, lanes) for start in range(0, size, lanes)]
    if lanes * int(integer[3:]) == 256:
        picks = [T.call_llvm_intrin(result, "llvm.x86.avx2.permps", part, chosen) for part in parts]
    elif len(parts) == 1:
        picks = [T.call_llvm_intrin(result, f"llvm.x86.avx512.permvar.{suffix}.512", parts[0], chosen)]
    else:
        name, pairs = (
            f"llvm.x86.avx512.vpermi2var.{pair_suffix}.512",
            zip(parts[::2], parts[1::2], strict=True),
        )
        picks = [T.call_llvm_intrin(result, name, low, chosen, high) for low, high in pairs]
    return T.Select(chosen < constant(size // 2, integer, lanes), *picks) if len(picks) == 2 else picks[0]
