"""Loading a kernel that was exported with its packed matrix. It needs no compiler and no log."""

from __future__ import annotations

import json
import math
import os
import platform
import zipfile
import zlib
from typing import Any

import numpy as np

from autosparse import dtypes
from autosparse.errors import InputError, InputTypeError
from autosparse.hardware.devices import instructions
from autosparse.hardware.threads import allowed_threads
from autosparse.knobs import Config
from autosparse.ops.terms import at_column
from autosparse.runtime.call import Call, host_call
from autosparse.runtime.call_cache import CallCache
from autosparse.runtime.ffi import Module
from autosparse.runtime.launch import Launch, Scratch
from autosparse.runtime.operands import ArrayType
from autosparse.runtime.pool import Code, Pool

FORMAT_VERSION = 1  # docs/models.md describes it

_pools: dict[bool, Pool] = {}  # by whether they have a Python caller, which those of 0.3.0 and before lack


def load_kernel(path: str | os.PathLike[str]) -> ExportedKernel:
    """Load an exported kernel. The file holds machine code, so load only one that you trust."""
    try:
        with np.load(path) as file:
            facts = json.loads(file["facts"].tobytes())
            if facts["version"] > FORMAT_VERSION:
                raise ValueError(f"it is from a newer autosparse (format {facts['version']}): upgrade")
            _require_processor(facts)
            return ExportedKernel(facts, dict(file))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    except (KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path}: not a whole file from `autosparse export`") from None
    except ValueError as error:
        cause = "not a file from `autosparse export`" if "pickle" in str(error) else error
        raise InputError(f"{path}: {cause}") from None


def _require_processor(facts: dict[str, Any]) -> None:
    if facts["machine"] != platform.machine():
        raise ValueError(f"it is for {facts['machine']}, and this processor is {platform.machine()}")
    if missing := sorted(set(facts["instructions"]) - instructions()):
        raise ValueError(f"it needs {', '.join(missing)}, which this processor lacks: try --target x86-64-v3")


class ExportedKernel:
    """Called as a `Kernel` is, on operands of the shapes that it was exported for."""

    def __init__(self, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self.op, self.config = facts["op"], Config(facts["config"])
        self.dtype = dtypes.numpy_dtype(facts["dtype"])
        self.shapes = {name: tuple(shape) for name, shape in facts["operands"].items()}
        self._programs = _Programs(facts, arrays)
        self._calls = CallCache(_Programs.prepare)

    def __call__(self, *operands: Any, out: Any = None) -> Any:
        if len(operands) != len(self.shapes):
            names = ", ".join(self.shapes) or "no operand"
            raise InputTypeError(f"this kernel takes {names}; got {len(operands)}")
        return self._calls.run(self._programs, operands, out)


class _Programs:
    """A file's programs: the one that is run, and last the one without padding."""

    def __init__(self, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        module = Module.from_library(arrays["library"].tobytes())
        pool = _shared_pool(module)
        self._facts, self.operands = facts, [at_column(name) for name in facts["operands"]]
        self._launches = [
            Launch(
                Code(pool, module[program["task"]], program["merge"] and module[program["merge"]]),
                program["tasks"],
                min(program["threads"], allowed_threads()),
                [arrays[a] if isinstance(a, str) else Scratch(**a) for a in program["arguments"]],
                arrays[program["owners"]],
                follows_limits=True,
            )
            for program in facts["programs"]
        ]

    def prepare(self, given: list[ArrayType]) -> Call:
        facts, (fast, exact) = self._facts, (self._launches[0], self._launches[-1])
        dtype, written = dtypes.numpy_dtype(facts["dtype"]), dtypes.numpy_dtype(facts["written_dtype"])
        types, result = dict(zip(facts["operands"], given, strict=True)), tuple(facts["result"])
        for name, type in types.items():
            shape = tuple(facts["operands"][name])
            if (facts["op"], name) == ("linear", "X") and _as_matrix(type.shape) == shape:
                result = (*type.shape[:-1], result[-1])
            elif type.shape != shape:
                raise InputError(f"{name} must have shape {shape} for this kernel, got {type.shape}")
            if dtypes.promote([type.dtype, dtype]) != dtype or type.target != "cpu":
                raise InputTypeError(
                    f"{name} must be {dtype} for this CPU kernel, got {type.dtype} on {type.target}"
                )
        in_torch = any(type.in_torch for type in given)
        return host_call(fast.run, lambda: exact.run, types, result, (dtype, written, dtype), in_torch)


def _shared_pool(module: Module) -> Pool:
    """Return the pool of the first file that was loaded. Each file has a copy, whose workers never end."""
    if (has_caller := module.get("python_caller") is not None) not in _pools:
        _pools.setdefault(has_caller, Pool(module))
    return _pools[has_caller]


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, ...]:
    return math.prod(shape[:-1]), *shape[-1:]
