"""What processors can do, as data: their vector units and the extensions of their instruction sets."""

import platform
from dataclasses import dataclass, field
from typing import Literal

MACHINE = "aarch64" if platform.machine() in ("aarch64", "arm64") else "x86_64"

Operation = Literal["int8_dot", "bfloat16_dot", "permute", "permute_pair", "permute_bytes", "compress_bytes"]


@dataclass(frozen=True)
class VectorUnit:
    """A family of vector registers. Every processor that has it has the extensions in `flags`."""

    bits: int
    registers: int
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Extension:
    """A group of instructions that a processor may have or lack.

    On x86 it reports them in `bit` of the word that `cpuid` returns for (leaf, subleaf, register), and the
    system must save the registers in the XCR0 mask `state`. On Arm the word is `getauxval(word[0])`.
    `operations` has the widest vector, in bits, of each operation that the extension adds.
    """

    flag: str  # Linux's name
    llvm_name: str
    word: tuple[int, int, int]
    bit: int
    state: int = 0
    operations: dict[Operation, int] = field(default_factory=dict)


_AVX2 = ("avx", "avx2", "fma", "pni", "popcnt", "sse4_1", "sse4_2", "ssse3")
X86_64_V3 = tuple(sorted((*_AVX2, "abm", "bmi1", "bmi2", "f16c", "movbe")))

VECTOR_UNITS = {
    "avx512": VectorUnit(512, 32, (*X86_64_V3, "avx512f")),
    "avx2": VectorUnit(256, 16, _AVX2),
    "sse": VectorUnit(128, 16),
    "neon": VectorUnit(128, 32),
}

_LEAF_1_ECX, _EXTENDED_ECX = (1, 0, 2), (0x80000001, 0, 2)
_LEAF_7_EBX, _LEAF_7_ECX, _LEAF_7_EDX, _LEAF_7_1_EAX = (7, 0, 1), (7, 0, 2), (7, 0, 3), (7, 1, 0)
_YMM, _ZMM = 0x06, 0xE6
_HWCAP, _HWCAP2 = (16, 0, 0), (26, 0, 0)

EXTENSIONS = {
    "x86_64": (
        Extension("pni", "sse3", _LEAF_1_ECX, 0),
        Extension("ssse3", "ssse3", _LEAF_1_ECX, 9, 0, {"permute_bytes": 128}),
        Extension("sse4_1", "sse4.1", _LEAF_1_ECX, 19),
        Extension("sse4_2", "sse4.2", _LEAF_1_ECX, 20),
        Extension("sse4a", "sse4a", _EXTENDED_ECX, 6),
        Extension("popcnt", "popcnt", _LEAF_1_ECX, 23),
        Extension("movbe", "movbe", _LEAF_1_ECX, 22),
        Extension("abm", "lzcnt", _EXTENDED_ECX, 5),
        Extension("tbm", "tbm", _EXTENDED_ECX, 21),
        Extension("bmi1", "bmi", _LEAF_7_EBX, 3),
        Extension("bmi2", "bmi2", _LEAF_7_EBX, 8),
        Extension("adx", "adx", _LEAF_7_EBX, 19),
        Extension("gfni", "gfni", _LEAF_7_ECX, 8),
        Extension("avx", "avx", _LEAF_1_ECX, 28, _YMM, {"permute": 128}),
        Extension("f16c", "f16c", _LEAF_1_ECX, 29, _YMM),
        Extension("fma", "fma", _LEAF_1_ECX, 12, _YMM),
        Extension("fma4", "fma4", _EXTENDED_ECX, 16, _YMM),
        Extension("xop", "xop", _EXTENDED_ECX, 11, _YMM),
        Extension("avx2", "avx2", _LEAF_7_EBX, 5, _YMM, {"permute": 256}),
        Extension("avx_vnni", "avxvnni", _LEAF_7_1_EAX, 4, _YMM, {"int8_dot": 256}),
        Extension("avx512f", "avx512f", _LEAF_7_EBX, 16, _ZMM, {"permute": 512, "permute_pair": 512}),
        Extension("avx512dq", "avx512dq", _LEAF_7_EBX, 17, _ZMM),
        Extension("avx512ifma", "avx512ifma", _LEAF_7_EBX, 21, _ZMM),
        Extension("avx512cd", "avx512cd", _LEAF_7_EBX, 28, _ZMM),
        Extension("avx512bw", "avx512bw", _LEAF_7_EBX, 30, _ZMM),
        Extension("avx512vl", "avx512vl", _LEAF_7_EBX, 31, _ZMM),
        Extension("avx512vbmi", "avx512vbmi", _LEAF_7_ECX, 1, _ZMM, {"permute_bytes": 512}),
        Extension("avx512_vbmi2", "avx512vbmi2", _LEAF_7_ECX, 6, _ZMM, {"compress_bytes": 512}),
        Extension("avx512_vnni", "avx512vnni", _LEAF_7_ECX, 11, _ZMM, {"int8_dot": 512}),
        Extension("avx512_bitalg", "avx512bitalg", _LEAF_7_ECX, 12, _ZMM),
        Extension("avx512_vpopcntdq", "avx512vpopcntdq", _LEAF_7_ECX, 14, _ZMM),
        Extension("avx512_vp2intersect", "avx512vp2intersect", _LEAF_7_EDX, 8, _ZMM),
        Extension("avx512_fp16", "avx512fp16", _LEAF_7_EDX, 23, _ZMM),
        Extension("avx512_bf16", "avx512bf16", _LEAF_7_1_EAX, 5, _ZMM, {"bfloat16_dot": 512}),
    ),
    "aarch64": (
        Extension("atomics", "lse", _HWCAP, 8),
        Extension("asimdhp", "fullfp16", _HWCAP, 10),
        Extension("asimdrdm", "rdm", _HWCAP, 12),
        Extension("fcma", "complxnum", _HWCAP, 14),
        Extension("sha3", "sha3", _HWCAP, 17),
        Extension("asimddp", "dotprod", _HWCAP, 20, 0, {"int8_dot": 128}),
        Extension("sve", "sve", _HWCAP, 22),
        Extension("asimdfhm", "fp16fml", _HWCAP, 23),
        Extension("sve2", "sve2", _HWCAP2, 1),
        Extension("i8mm", "i8mm", _HWCAP2, 13),
        Extension("bf16", "bf16", _HWCAP2, 14, 0, {"bfloat16_dot": 128}),
    ),
}

# LLVM would use these on the strength of a processor's name. Linux reports no flag that confirms them.
UNCONFIRMED = {
    "x86_64": (
        *("avx10.1", "avxifma", "avxneconvert", "avxvnniint8", "avxvnniint16"),
        *("egpr", "push2pop2", "ppx", "ndd", "ccmp", "nf", "cf", "zu"),  # APX
    ),
    "aarch64": (),
}
