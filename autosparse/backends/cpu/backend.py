"""From a config to something that runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from autosparse.backends.cpu.layout import CpuLayout, fill, pack_pattern
from autosparse.backends.cpu.modules import load_code, load_pass
from autosparse.backends.cpu.passes import Passes
from autosparse.backends.cpu.plan import CpuPlan
from autosparse.backends.cpu.program import Binding, Code, Program
from autosparse.backends.cuda.backend import GpuRecipe
from autosparse.backends.cuda.modules import load_task
from autosparse.backends.cuda.passes import GpuPasses
from autosparse.backends.defaults import default_config, every_default
from autosparse.dtypes import arithmetic_dtype, numpy_dtype
from autosparse.errors import InputTypeError
from autosparse.knobs import Config
from autosparse.matrix.pattern import Pattern
from autosparse.ops.formulas import Scatter, Shape
from autosparse.ops.structural import Launcher, Structural
from autosparse.runtime.arrays import for_kernel
from autosparse.runtime.background import in_background
from autosparse.runtime.call import Call, keep
from autosparse.runtime.gpu_arrays import on_host
from autosparse.runtime.operands import Operands
from autosparse.schedule.memory import require_memory
from autosparse.schedule.workload import Workload

_SMALL_GRAPH = 1 << 18  # entries


@dataclass(frozen=True)
class Recipe:
    """Code and a packed pattern, which lack only the values."""

    workload: Workload
    plan: CpuPlan
    code: Code | None  # None where the result has no features
    layout: CpuLayout

    @classmethod
    def of(cls, workload: Workload, config: Config) -> Recipe:
        pattern, default = workload.pattern, default_config(workload)
        if (config is default or not pattern.nnz) and not isinstance(workload.op.formula, Scatter):
            key = workload.signature, workload.device, default, pattern.order is None
            plan, code = _plain.get(key) or keep(_plain, key, _compiled_with_kin(workload, default))
            return cls(workload, plan, code, pack_pattern(pattern, plan.layout_options))
        require_memory(config, workload)
        plan = CpuPlan.of(workload, config if pattern.nnz else default)
        layout = in_background(partial(pack_pattern, pattern, plan.layout_options))  # both take about as long
        return cls(workload, plan, _code(workload, plan), layout.result())

    def filled(self, values: Any) -> Filled:
        return Filled(self, on_host(values) if self.workload.op.reads_values else None)


def recipe_for(workload: Workload, config: Config) -> Recipe | GpuRecipe:
    return GpuRecipe(workload, config) if workload.on_gpu else Recipe.of(workload, config)


_plain: dict[Hashable, tuple[CpuPlan, Code | None]] = {}  # default plans, which hold for any size of matrix


def _compiled_with_kin(workload: Workload, default: Config) -> tuple[CpuPlan, Code | None]:
    """A small graph may be the first of many, and none of the others should have to wait for a build."""
    pattern = workload.pattern
    for order in (None, pattern.indices) if pattern.nnz < _SMALL_GRAPH else ():  # sorted, and not
        kin = replace(workload, pattern=Pattern(pattern.shape, pattern.indptr, pattern.indices, order))
        for config in every_default(kin):
            _compiled(kin, config)
    return _compiled(workload, default)


def _compiled(workload: Workload, config: Config) -> tuple[CpuPlan, Code | None]:
    return (plan := CpuPlan.of(workload, config)), _code(workload, plan)


def _code(workload: Workload, plan: CpuPlan) -> Code | None:
    return load_code(plan.spec) if all(workload.signature.result_features) else None


class Filled:
    """A recipe with the matrix's values, or with None for all ones."""

    def __init__(self, recipe: Recipe, values: np.ndarray | None) -> None:
        self.workload, self._recipe, self._given, self.values = recipe.workload, recipe, values, None
        signature = self.workload.signature
        if signature.op.reads_values:
            dtype = signature.dtype
            if signature.packs_values and dtype.kind != "c":
                dtype = arithmetic_dtype(dtype)
            values = np.ones(self.workload.pattern.nnz, dtype) if values is None else values
            self.values = for_kernel(
                fill(recipe.layout.entries, values, dtype) if signature.packs_values else values, dtype
            )

    @cached_property
    def written_dtype(self) -> np.dtype:
        return numpy_dtype(self._recipe.plan.spec.result_dtype)

    def program(self, shapes: Mapping[str, Shape]) -> Program:
        recipe = self._recipe
        if recipe.code is None:
            return _do_nothing
        return Binding(recipe.code, self.workload, recipe.plan, recipe.layout, self.values, shapes).call

    def call(self, operands: Operands, dtype: np.dtype, in_torch: bool) -> Call:
        """`dtype` is the one that the caller gets."""
        if operands.home:
            raise InputTypeError(
                "this kernel is for the CPU, got arrays on a GPU: compile it with target='cuda'"
            )
        workload, values = self.workload, self._given
        shape = operands.result_shape(workload)

        def exact() -> Program:
            return Filled(Recipe.of(workload, default_config(workload)), values).program(operands_shapes)

        operands_shapes = operands.shapes  # and not the operands themselves, which would stay alive
        program = self.program(operands.shapes) if math.prod(shape) else _do_nothing
        return Call(
            program, exact, operands.given, shape, (workload.dtype, self.written_dtype, dtype), in_torch
        )


def passes_for(workload: Workload, config: Config) -> Launcher:
    if workload.on_gpu:
        return GpuPasses(load_task, workload.gpu)
    threads = config["threads"]
    return Passes(partial(load_pass, workload.cpu), threads, threads * config["chunks"])


def build_candidate(workload: Workload, config: Config, values: np.ndarray) -> Callable[..., Any]:
    """What the measuring process runs: `candidate(operands, out)`, which returns a structural result."""
    if isinstance(formula := workload.op.formula, Structural):
        passes, sample = passes_for(workload, config), formula.sample(workload.pattern)
        return lambda operands, out: sample.run(passes, workload.pattern, values)
    filled = Filled(Recipe.of(workload, config), values)
    program = filled.program(workload.operand_shapes)
    if filled.written_dtype == workload.dtype:
        return program
    written = np.empty(workload.result_shape, filled.written_dtype)

    def rounding(operands: Sequence[Any], out: np.ndarray) -> None:
        program(operands, written)
        out.view(workload.dtype)[...] = written

    return rounding


def _do_nothing(operands: Sequence[Any], out: Any, beside_torch: bool = False) -> None:
    pass
