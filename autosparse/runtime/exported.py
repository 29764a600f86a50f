"""Loading a kernel that was exported with its packed matrix. It needs no compiler and no log."""

from __future__ import annotations

import json
import math
import os
import platform
import threading
import zipfile
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from autosparse import dtypes
from autosparse.backends.cpu.arguments import Scratch
from autosparse.errors import InputError, InputTypeError
from autosparse.hardware.devices import allowed_threads, instructions
from autosparse.knobs import Config
from autosparse.runtime import shutdown
from autosparse.runtime.arrays import as_operand
from autosparse.runtime.call import Call, Calls
from autosparse.runtime.libraries import load_library
from autosparse.runtime.pool import Pool

FORMAT_VERSION = 1  # docs/models.md describes it

_pools: dict[int, Pool] = {}  # by the format's version


def load_kernel(path: str | os.PathLike[str]) -> ExportedKernel:
    """The file holds machine code, so load only one that you trust."""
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

    @shutdown.calls_kernels
    def __init__(self, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        if shutdown.exiting_thread:
            shutdown.park()
        self.op, self.config, self.dtype = (
            facts["op"],
            Config(facts["config"]),
            dtypes.numpy_dtype(facts["dtype"]),
        )
        self.shapes = {name: tuple(shape) for name, shape in facts["operands"].items()}
        module = load_library(arrays["library"].tobytes(), for_ever=False)
        pool = _shared_pool(facts["version"], module)
        self._programs = [_Program(module, pool, program, arrays) for program in facts["programs"]]
        self._result, self._calls = tuple(facts["result"]), Calls(list(self.shapes), self._prepare)
        self._written = dtypes.numpy_dtype(facts["written_dtype"])

    def __call__(self, *operands: Any, out: Any = None) -> Any:
        return self._calls.run(operands, out)

    def _prepare(self, given: Sequence[Any]) -> Call:
        if len(given) != len(self.shapes):
            raise InputTypeError(
                f"this kernel takes {', '.join(self.shapes) or 'no operand'}; got {len(given)}"
            )
        operands, result = dict(zip(self.shapes, given, strict=True)), self._result
        for name, array in ((name, as_operand(name, operand)) for name, operand in operands.items()):
            if (self.op, name) == ("linear", "X") and _as_matrix(array.shape) == self.shapes[name]:
                result = (*array.shape[:-1], result[-1])
            elif array.shape != self.shapes[name]:
                raise InputError(
                    f"{name} must have shape {self.shapes[name]} for this kernel, got {array.shape}"
                )
            if dtypes.promote([array.dtype, self.dtype]) != self.dtype:
                raise InputTypeError(f"{name} must be {self.dtype} for this kernel, got {array.dtype}")
        fast, exact = self._programs[0], self._programs[-1]
        return Call(
            fast.call,
            lambda: exact.call,
            operands,
            result,
            (self.dtype, self._written, self.dtype),
            False,
        )


def _shared_pool(version: int, module: Any) -> Pool:
    """Return the pool of the first file that was loaded. Each file has a copy, whose workers never end."""
    if version not in _pools:
        _pools.setdefault(version, Pool(module))
    return _pools[version]


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, ...]:
    return math.prod(shape[:-1]), *shape[-1:]


class _Program(threading.local):
    def __init__(self, module: Any, pool: Pool, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        from tvm_ffi import from_dlpack

        given = [arrays[a] if isinstance(a, str) else Scratch(**a).new() for a in facts["arguments"]]
        arguments, team = list(map(from_dlpack, given)), min(facts["threads"], allowed_threads())
        self._runs = [
            partial(run, module[facts["task"]], facts["tasks"], team, *arguments) for run in pool.launchers
        ]
        self._merge = facts["merge"] and partial(
            module[facts["merge"]], arrays[facts["owners"]], arguments[-1]
        )

    @shutdown.calls_kernels
    def call(self, operands: Sequence[Any], out: Any, beside_torch: bool = False) -> int:
        if shutdown.exiting_thread:
            shutdown.park()
        suspect = self._runs[beside_torch](*operands, out)
        if self._merge:
            self._merge(out)
        return suspect
