"""From a spec to its machine code, through the kernel cache. Only a miss needs TVM and NVRTC."""

import functools
from collections.abc import Callable
from importlib import import_module

from autosparse.backends.codegen.cache import cached, compiled, compiling
from autosparse.backends.cuda.binary import Binary
from autosparse.backends.cuda.plan import SourceSpec


@functools.cache
def load_binary(spec: SourceSpec) -> Binary:
    """Return a spec's machine code. Threads can compile at the same time."""
    return cached_binary(spec.digest, spec.arch, lambda: source_of(spec))


def cached_binary(digest: str, arch: str, source: Callable[[], str]) -> Binary:
    """Return the machine code of the spec with this digest, and compile its source if the cache lacks that.

    A driver may be too old for code from the next major version of CUDA, so that version is in the key.
    """
    major_version = import_module("cuda.bindings").__version__.partition(".")[0]
    key = f"cuda {major_version} {digest}"
    return Binary.from_bytes(cached(key, lambda: Binary.compile(source(), arch).to_bytes()))


def source_of(spec: SourceSpec) -> str:
    """Return a spec's .cu file. The helper process generates it if the cache lacks it."""
    return compiled(f"cuda source {spec.digest}", f"a kernel for {spec.arch}", _generate, spec).decode()


def _generate(spec: SourceSpec) -> bytes:
    with compiling:
        from autosparse.backends.cuda.codegen import kernel

        return kernel.generate(spec).encode()
