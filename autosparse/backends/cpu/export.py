"""Writing a kernel and its packed matrix to one file."""

from __future__ import annotations

import io
import json
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from autosparse.api.request import KernelRequest
from autosparse.backends.cpu import modules as cpu
from autosparse.backends.cpu.arguments import Scratch, arguments_for, shape_numbers, task_count
from autosparse.backends.cpu.backend import Recipe
from autosparse.backends.defaults import default_config
from autosparse.errors import InputError
from autosparse.knobs import Config
from autosparse.ops.structural import Structural
from autosparse.records.location import Database
from autosparse.records.outputs import output_file
from autosparse.runtime.exported import FORMAT_VERSION


def export(
    job: KernelRequest, config: Config, path: Path, db: Database = None, inputs: Iterable[Path] = ()
) -> None:
    """Write the kernel for `config` to `path`, which must be neither a log nor one of `inputs`."""
    workload = job.workload
    if workload.on_gpu or isinstance(workload.op.formula, Structural):
        raise InputError(
            "only a CPU kernel that computes can be exported, and not one that only moves entries"
        )
    if workload.signature.symbolic or not all(workload.result_shape):
        raise InputError(
            "an exported kernel has fixed shapes, and a result that is not empty: give the width"
        )
    if (linker := shutil.which(os.environ.get("CC") or "cc")) is None:
        raise InputError(
            "exporting needs `cc` to link the kernel, though loading it does not: install gcc or clang"
        )
    recipes = [Recipe.of(workload, config)]
    if recipes[0].plan.spec.format.pads:  # plain CSR runs again where padding has met an Inf
        recipes.append(Recipe.of(workload, default_config(workload)))
    arrays: dict[str, Any] = {}
    facts = {
        "version": FORMAT_VERSION,
        "machine": platform.machine(),
        "instructions": sorted(workload.cpu.flags),
        "op": workload.op.name,
        "config": dict(config),
        "dtype": workload.dtype.name,
        "written_dtype": recipes[0].plan.spec.result_dtype,
        "operands": workload.operand_shapes,
        "result": workload.result_shape,
        "programs": [_program(f"kernel{n}", recipe, job, arrays) for n, recipe in enumerate(recipes)],
    }
    modules = [
        cpu.pool_module(),
        *(cpu.named_module(r.plan.spec, f"kernel{n}") for n, r in enumerate(recipes)),
    ]
    arrays |= {
        "library": _linked(linker, modules),
        "facts": np.frombuffer(json.dumps(facts).encode(), np.uint8),
    }
    archive = io.BytesIO()  # a pipe or a device cannot seek, as writing an archive does
    np.savez(archive, **arrays)
    with output_file(path, db, "wb", inputs) as file:
        file.write(archive.getbuffer())


def _program(name: str, recipe: Recipe, job: KernelRequest, arrays: dict[str, Any]) -> dict[str, Any]:
    workload, plan, layout = recipe.workload, recipe.plan, recipe.layout
    numbers = shape_numbers(workload, plan, workload.operand_shapes)
    arguments = arguments_for(workload, plan, layout, recipe.filled(job.tensor.stored).values, numbers)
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


def _linked(linker: str, modules: list[Any]) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        objects = [str(Path(folder, f"{n}.o")) for n in range(len(modules))]
        for module, file in zip(modules, objects, strict=True):
            module.write_to_file(file)
        done = subprocess.run(
            [linker, "-shared", *objects, "-lm", "-o", f"{folder}/k.so"], capture_output=True, text=True
        )
        if done.returncode:
            raise InputError(f"{linker} could not link the kernel: {done.stderr}")
        return np.fromfile(f"{folder}/k.so", np.uint8)
