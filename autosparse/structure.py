"""What tensors that differ only in their values share: a pattern, a pin, and the kernels chosen for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from autosparse import dispatch
from autosparse.codegen.cpu import load_pool
from autosparse.knobs import Config
from autosparse.operands import Operands
from autosparse.ops import Operator
from autosparse.ops.structural import Launcher, Structural
from autosparse.pattern import Pattern
from autosparse.recipe import passes_for, recipe_for
from autosparse.runtime.call import keep
from autosparse.runtime.cuda.arrays import GpuArray
from autosparse.schedule.pin import Pin
from autosparse.signature import Signature, kernel_dtype, result_dtype
from autosparse.workload import Workload


@dataclass(frozen=True)
class Structure:
    pattern: Pattern
    pin: Pin = field(default_factory=Pin)
    name: str = ""
    _recipes: dict[tuple[Signature, str], Any] = field(default_factory=dict)
    _passes: dict[str, Launcher] = field(default_factory=dict)

    def prepare(self, op: Operator, values: Any, in_torch: bool, given: Sequence[Any]) -> Any:
        """A call runs on the GPU that has its operands or the values that it reads, or else on the CPU."""
        operands = Operands.of(op, self.pattern, given)
        dtype = result_dtype(op, None if values is None else values.dtype, operands.dtypes.values())
        signature = Signature.of(op, operands.features, value_features(values), kernel_dtype(dtype))
        home = operands.home or (values if isinstance(values, GpuArray) and op.reads_values else None)
        target = f"cuda:{home.device}" if home else "cpu"
        if (recipe := self._recipes.get((signature, target))) is None:
            load_pool()  # before the entries are sorted, so that the first graph builds the sort too
            workload = Workload.of(signature, self.pattern, target)
            config, _ = dispatch.choose(workload, self.pin, None)
            recipe = keep(self._recipes, (signature, target), recipe_for(workload, config))
        return recipe.filled(values).call(operands, dtype, in_torch)

    def passes(self, name: str) -> Launcher:
        if name not in self._passes:
            workload = Workload.of(Signature.structural(name), self.pattern)
            self.use(workload, dispatch.choose(workload, Pin(), None)[0])
        return self._passes[name]

    def use(self, workload: Workload, config: Config, recipe: Any = None) -> None:
        """Serve the operator's calls with this config from now on."""
        if isinstance(workload.op.formula, Structural):
            self._passes[workload.op.name] = passes_for(workload, config)
        else:
            target = f"cuda:{workload.gpu.ordinal}" if workload.on_gpu else "cpu"
            self._recipes[workload.signature, target] = recipe

    def __reduce__(self) -> tuple[Any, ...]:
        """Kernels are machine code for one process, so copies and pickles go without them."""
        return Structure, (self.pattern, self.pin, self.name)


def value_features(values: Any) -> tuple[int, ...]:
    return () if values is None else values.shape[1:]
