"""What tensors that differ only in their values share: a pattern, a pin, and the kernels chosen for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autosparse import dispatch
from autosparse.codegen.cpu import load_pool
from autosparse.knobs import Config
from autosparse.ops import Operator
from autosparse.ops.structural import Structural
from autosparse.pattern import Pattern
from autosparse.recipe import Filled, Operands, Recipe, passes_for
from autosparse.runtime.call import Call, keep
from autosparse.runtime.passes import Passes
from autosparse.schedule.pin import Pin
from autosparse.signature import Signature, kernel_dtype, result_dtype
from autosparse.workload import Workload


@dataclass(frozen=True)
class Structure:
    pattern: Pattern
    pin: Pin = field(default_factory=Pin)
    name: str = ""
    _recipes: dict[Signature, Recipe] = field(default_factory=dict)
    _passes: dict[str, Passes] = field(default_factory=dict)

    def prepare(self, op: Operator, values: np.ndarray | None, in_torch: bool, given: Sequence[Any]) -> Call:
        operands = Operands.of(op, self.pattern, given)
        dtype = result_dtype(op, None if values is None else values.dtype, operands.dtypes.values())
        signature = Signature.of(op, operands.features, value_features(values), kernel_dtype(dtype))
        if (recipe := self._recipes.get(signature)) is None:
            load_pool()  # before the entries are sorted, so that the first graph builds the sort too
            workload = Workload.of(signature, self.pattern)
            config, _ = dispatch.choose(workload, self.pin, None)
            recipe = keep(self._recipes, signature, Recipe.of(workload, config))
        return Filled(recipe, values).call(operands, dtype, in_torch)

    def passes(self, name: str) -> Passes:
        if name not in self._passes:
            workload = Workload.of(Signature.structural(name), self.pattern)
            self.use(workload, dispatch.choose(workload, Pin(), None)[0])
        return self._passes[name]

    def use(self, workload: Workload, config: Config, recipe: Recipe | None = None) -> None:
        """Serve the operator's calls with this config from now on."""
        if isinstance(workload.op.formula, Structural):
            self._passes[workload.op.name] = passes_for(workload, config)
        else:
            self._recipes[workload.signature] = recipe or Recipe.of(workload, config)

    def __reduce__(self) -> tuple[Any, ...]:
        """Kernels are machine code for one process, so copies and pickles go without them."""
        return Structure, (self.pattern, self.pin, self.name)


def value_features(values: np.ndarray | None) -> tuple[int, ...]:
    return () if values is None else values.shape[1:]
