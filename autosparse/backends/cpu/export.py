"""Writing a kernel and its packed matrix to one file."""

from __future__ import annotations

import io
import json
import os
import platform
import shutil
import subprocess
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from autosparse.backends.base import PackedKernel
from autosparse.backends.cpu import building
from autosparse.backends.cpu.arguments import arguments_for, shape_numbers, task_count
from autosparse.backends.cpu.values import pack_values
from autosparse.errors import InputError
from autosparse.runtime import service
from autosparse.runtime.exported import FORMAT_VERSION
from autosparse.runtime.launch import Scratch
from autosparse.runtime.values import Values


def export(kernels: list[PackedKernel], values: Values) -> bytes:
    """Return the archive of a kernel and, if that pads, of the plain one that follows it."""
    workload, plan = kernels[0].workload, kernels[0].plan
    if workload.signature.symbolic or not all(workload.result_shape):
        raise InputError(
            "an exported kernel has fixed shapes, and a result that is not empty: give the width"
        )
    if (linker := shutil.which(os.environ.get("CC") or "cc")) is None:
        raise InputError(
            "exporting needs `cc` to link the kernel, though loading it does not: install gcc or clang"
        )
    arrays: dict[str, Any] = {}
    facts = {
        "version": FORMAT_VERSION,
        "machine": platform.machine(),
        "instructions": sorted(workload.cpu.flags),
        "op": workload.op.name,
        "config": dict(plan.config),
        "dtype": workload.dtype.name,
        "written_dtype": plan.spec.result_dtype,
        "operands": workload.operand_shapes,
        "result": workload.result_shape,
        "programs": [_program(f"kernel{n}", kernel, values, arrays) for n, kernel in enumerate(kernels)],
    }
    objects = [service.run(building.kernel_code, k.plan.spec, f"kernel{n}") for n, k in enumerate(kernels)]
    arrays |= {
        "library": _linked(linker, [service.run(building.pool_code), *objects]),
        "facts": np.frombuffer(json.dumps(facts).encode(), np.uint8),
    }
    archive = io.BytesIO()
    np.savez(archive, **arrays)
    return archive.getvalue()


def _program(name: str, kernel: PackedKernel, values: Values, arrays: dict[str, Any]) -> dict[str, Any]:
    workload, plan, layout = kernel.workload, kernel.plan, kernel.layout
    numbers = shape_numbers(workload, plan, workload.operand_shapes)
    arguments = arguments_for(workload, plan, layout, pack_values(kernel, values), numbers)
    arrays |= {f"{name}.{key}": np.asarray(a) for key, a in arguments.items() if not isinstance(a, Scratch)}
    arrays[f"{name}.owners"] = layout.spare_rows
    return {
        "task": f"{name}_task",
        "merge": f"{name}_merge" if plan.spec.spare_rows else None,
        "owners": f"{name}.owners",
        "tasks": task_count(plan, layout, numbers),
        "threads": plan.config["threads"],
        "arguments": [
            asdict(a) if isinstance(a, Scratch) else f"{name}.{key}" for key, a in arguments.items()
        ],
    }


def _linked(linker: str, codes: list[bytes]) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        objects = [str(Path(folder, f"{n}.o")) for n in range(len(codes))]
        for code, file in zip(codes, objects, strict=True):
            Path(file).write_bytes(code)
        done = subprocess.run(
            [linker, "-shared", *objects, "-lm", "-o", f"{folder}/k.so"], capture_output=True, text=True
        )
        if done.returncode:
            raise InputError(f"{linker} could not link the kernel: {done.stderr}")
        return np.fromfile(f"{folder}/k.so", np.uint8)
