"""The instructions that differ between processors: dot products of words, permutes and masked accesses."""

from __future__ import annotations

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import HELD_AS, Array, Expr, constant, let, rounded, vector_type, widened
from autosparse.backends.cpu.layers.spec import LayerSpec
from autosparse.dtypes import HALVES, numpy_dtype

_PERMUTES = {1: "qi", 2: "hi", 4: "d"}  # by the bytes of an element
_VECTOR_BYTES = 64


def bits_as(dtype: str, lanes: int, value: Expr) -> Expr:
    return T.reinterpret(vector_type(dtype, lanes), value)


def lane_numbers(lanes: int) -> Expr:
    return T.Ramp(T.int32(0), T.int32(1), lanes)


def dot(spec: LayerSpec, total: Expr, operand: Expr, weights: Expr) -> Expr:
    """Add to each lane of `total` the dot product of that lane's words of `operand` and `weights`."""
    lanes = spec.lanes
    if _dot_body(spec):
        words = bits_as("int32", lanes, total), operand, weights
        return bits_as(spec.accumulator, lanes, T.call_extern(vector_type("int32", lanes), "dot", *words))
    operand, weights = let(operand), let(weights)
    for position in range(spec.per_word):
        total = total + _element(spec, operand, position) * _element(spec, weights, position)
    return total


def _element(spec: LayerSpec, words: Expr, position: int) -> Expr:
    """Return one value of each word, in the accumulator's dtype."""

    def c(number: int) -> Expr:
        return constant(number, "int32", spec.lanes)

    if spec.precision == "int8":
        return words << c(24 - 8 * position) >> c(24)
    if spec.precision == "bfloat16":
        words = words & c(-1 << 16) if position else words << c(16)
    return bits_as("float32", spec.lanes, words)


def look_up(table: list[Expr], itemsize: int, offsets: Array) -> Expr:
    """Return 16 words made of the elements that `offsets` name in some vectors, by `itemsize` bytes.

    One permute chooses from two vectors, and each further bit of an offset chooses between two permutes.
    """
    lanes, dtype = _VECTOR_BYTES // itemsize, f"int{8 * itemsize}"
    kind, name = vector_type(dtype, lanes), f"llvm.x86.avx512.vpermi2var.{_PERMUTES[itemsize]}.512"
    chosen = let(T.cast(offsets.load(0, lanes), kind))
    vectors = [bits_as(dtype, lanes, vector) for vector in table]
    pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
    found, bit = [T.call_llvm_intrin(kind, name, low, chosen, high) for low, high in pairs], 2 * lanes
    while len(found) > 1:
        zero = constant(0, dtype, lanes)
        is_high = chosen < zero if itemsize == 1 else T.NE(chosen & constant(bit, dtype, lanes), zero)
        found = [T.Select(is_high, high, low) for low, high in zip(found[::2], found[1::2], strict=True)]
        bit *= 2
    return bits_as("int32", 16, found[0])


def load_where(array: Array, lanes: int, mask: Expr, indices: Expr = None) -> Expr:
    """Load floats in the lanes where `mask` holds, from `indices` if they are given. Other lanes are zero."""
    if mask is True:
        return array.load(0, lanes)
    bits, more = _bits_of(array), () if indices is None else (indices,)
    name = f"{'gather' if more else 'load'}_{bits}x{lanes}"
    loaded = T.call_extern(vector_type(f"uint{bits}", lanes), name, array.address(), mask, *more)
    return widened(loaded, array.dtype, lanes) if array.dtype in HALVES else bits_as("float32", lanes, loaded)


def store_where(array: Array, lanes: int, mask: Expr, value: Expr) -> None:
    if mask is True:
        array.store(value, 0, lanes)
        return
    held = (
        rounded(let(value), array.dtype, lanes) if array.dtype in HALVES else bits_as("uint32", lanes, value)
    )
    T.evaluate(T.call_extern("int32", f"store_{_bits_of(array)}x{lanes}", array.address(), mask, held))


def _bits_of(array: Array) -> int:
    return 8 * numpy_dtype(HELD_AS.get(array.dtype, array.dtype)).itemsize


def llvm_source(spec: LayerSpec) -> str:
    """Return the LLVM IR of the functions that this module's code calls."""
    source = "".join(_masked_accesses(bits, lanes) for bits in (16, 32) for lanes in (4, 8, 16))
    if body := _dot_body(spec):
        words = f"<{spec.lanes} x i32>"
        source += f"define {words} @dot({words} %total, {words} %x, {words} %w) {{{body}ret {words} %sum }}"
    return source


def _masked_accesses(bits: int, lanes: int) -> str:
    data, mask, kind = f"<{lanes} x i{bits}>", f"<{lanes} x i1>", f"v{lanes}i{bits}"
    indices, pointers, zeros = f"<{lanes} x i32>", f"<{lanes} x ptr>", f"{data} zeroinitializer"
    return f"""
    define {data} @load_{bits}x{lanes}(ptr %at, {mask} %mask) {{
      %data = call {data} @llvm.masked.load.{kind}.p0(ptr %at, i32 1, {mask} %mask, {zeros})
      ret {data} %data
    }}
    define {data} @gather_{bits}x{lanes}(ptr %first, {mask} %mask, {indices} %indices) {{
      %at = getelementptr i{bits}, ptr %first, {indices} %indices
      %data = call {data} @llvm.masked.gather.{kind}.v{lanes}p0({pointers} %at, i32 1, {mask} %mask, {zeros})
      ret {data} %data
    }}
    define i32 @store_{bits}x{lanes}(ptr %at, {mask} %mask, {data} %data) {{
      call void @llvm.masked.store.{kind}.p0({data} %data, ptr %at, i32 1, {mask} %mask)
      ret i32 0
    }}
    """


def _dot_body(spec: LayerSpec) -> str | None:
    """Return IR that computes %sum from %total, %x and %w, if the processor has instructions for that."""
    device, lanes, bits = spec.device, spec.lanes, 32 * spec.lanes
    words, octets, shorts = f"<{lanes} x i32>", f"<{4 * lanes} x i8>", f"<{2 * lanes} x i16>"

    def intrinsic(name: str, total: str, factor: str) -> str:
        return f"""
          %t = bitcast {words} %total to {total}
          %a = bitcast {words} %x to {factor}
          %b = bitcast {words} %w to {factor}
          %s = call {total} @llvm.{name}({total} %t, {factor} %a, {factor} %b)
          %sum = bitcast {total} %s to {words}
        """

    is_arm = device.isa == "neon"
    if spec.precision == "bfloat16" and device.widest("bfloat16_dot") >= bits:
        name = "aarch64.neon.bfdot.v4f32.v8bf16" if is_arm else f"x86.avx512bf16.dpbf16ps.{bits}"
        return intrinsic(name, f"<{lanes} x float>", f"<{2 * lanes} x bfloat>")
    if spec.precision != "int8":
        return None
    if device.widest("int8_dot") >= bits:
        name = "aarch64.neon.sdot.v4i32.v16i8" if is_arm else f"x86.avx512.vpdpbusd.{bits}"
        return intrinsic(name, words, octets)
    if device.isa not in ("avx2", "avx512"):
        return None
    # pmaddubsw takes one factor without a sign, so the weight's sign moves to the operand.
    family, suffix = ("avx2", "") if bits == 256 else ("ssse3", ".128")
    return f"""
      %a = bitcast {words} %x to {octets}
      %b = bitcast {words} %w to {octets}
      %size = call {octets} @llvm.abs.v{4 * lanes}i8({octets} %b, i1 false)
      %signed = call {octets} @llvm.x86.{family}.psign.b{suffix}({octets} %a, {octets} %b)
      %pairs = call {shorts} @llvm.x86.{family}.pmadd.ub.sw{suffix}({octets} %size, {octets} %signed)
      %fours = call {words} @llvm.x86.{"avx2" if bits == 256 else "sse2"}.pmadd.wd(
        {shorts} %pairs, {shorts} splat (i16 1))
      %sum = add {words} %total, %fours
    """
