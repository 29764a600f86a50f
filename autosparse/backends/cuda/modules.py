"""The CUDA code generator. It imports TVM when a source is first wanted."""

import functools
from typing import Any

from autosparse.backends.codegen.cache import cached, compiling, source_digest
from autosparse.backends.cuda import nvcc
from autosparse.backends.cuda.plan import SourceSpec


def source_of(spec: SourceSpec) -> str:
    """One .cu file, with a host function `task` that launches its kernels."""
    with compiling:
        from autosparse.backends.codegen import compiler
        from autosparse.backends.cuda.codegen import kernel

        return compiler.cuda_source(kernel.generate(spec), spec.arch)


@functools.lru_cache(maxsize=128)
def load_task(spec: SourceSpec) -> Any:
    """That function, from the cache on disk or newly built. Threads can build at the same time."""
    with compiling:
        from autosparse.backends.codegen import compiler
    key = f"{spec} {nvcc.version()} {compiler.tvm.__version__} {source_digest()}"
    return nvcc.load(cached(key, lambda: nvcc.build(source_of(spec), spec.arch)))
