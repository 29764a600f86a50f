"""The CPU code generator. It imports TVM when a kernel is first wanted."""

import functools
import hashlib
import os
import threading
from pathlib import Path

from autosparse.codegen.cache import cached
from autosparse.runtime.pool import Pool, pool_source
from autosparse.runtime.program import Code
from autosparse.schedule.plan import Spec

# Logged with each trial. Raise it when a config's speed changes enough to make old timings mislead.
GENERATOR_VERSION = 1

# A fork waits for the compiler, so that the child does not inherit it half way through a job.
_compiling = threading.RLock()
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


@functools.lru_cache(maxsize=32)
def load_code(spec: Spec) -> Code:
    """The kernel, from the cache on disk or newly generated."""
    with _compiling:
        pool = load_pool()
        from autosparse.codegen import compiler
        from autosparse.codegen.cpu.kernel import generate

        target = compiler.llvm_target(spec.device)
        key = f"{spec} {target} {compiler.tvm.__version__} {_source_digest()}"
        module = compiler.load_ir(
            cached(key, lambda: compiler.build(generate(spec), target).inspect_source("ll"))
        )
        return Code(pool, module["task"], module["merge"] if spec.spare_rows else None)


@functools.cache
def load_pool() -> Pool:
    with _compiling:
        from autosparse.codegen import compiler

        return Pool(compiler.load_portable_ir(pool_source()))


@functools.cache
def _source_digest() -> str:
    """Changes with any file that a kernel's code comes from."""
    package = Path(__file__).parents[2]
    folders = ("codegen", "formats", "ops", "schedule")
    files = sorted(f for name in folders for f in (package / name).rglob("*") if f.suffix in (".py", ".ll"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
