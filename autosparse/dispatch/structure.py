"""What tensors that differ only in their values share: a pattern, a pin, and the kernels chosen for them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from autosparse.backends.cpu.backend import passes_for, recipe_for
from autosparse.backends.cpu.effort import break_even
from autosparse.backends.cpu.modules import load_pool
from autosparse.backends.defaults import with_defaults
from autosparse.dispatch import choice as dispatch
from autosparse.dispatch.usage import USES, WorkloadCost
from autosparse.knobs import Config
from autosparse.matrix.pattern import Pattern
from autosparse.ops import Operator
from autosparse.ops.structural import Launcher, Structural
from autosparse.runtime.call import Calls, keep
from autosparse.runtime.gpu_arrays import GpuArray
from autosparse.runtime.operands import Operands
from autosparse.schedule.pin import Pin
from autosparse.schedule.signature import Signature, kernel_dtype, result_dtype
from autosparse.schedule.workload import Workload

Stored = np.ndarray | GpuArray | None  # a tensor's values, where None is all ones


_CALLS_TO_COME = 20  # for each that has been made, as a guess


@dataclass
class Structure:
    pattern: Pattern
    pin: Pin = field(default_factory=Pin)
    name: str = ""
    expected_calls: float = 1  # of each operator
    _recipes: dict[tuple[Signature, str], Any] = field(default_factory=dict)
    _stopgaps: dict[tuple[Signature, str], Any] = field(default_factory=dict)  # until calls repay better ones
    _passes: dict[str, Launcher] = field(default_factory=dict)
    _layers: dict[tuple[np.dtype, str], Config] = field(default_factory=dict)  # tuned at some token count
    tensors: dict[str, Any] = field(default_factory=dict)  # its coordinates in torch, by device

    def prepare(
        self, op: Operator, values: Stored, in_torch: bool, given: Sequence[Any], calls_made: int = 0
    ) -> Any:
        recipe, operands, dtype = self.recipe(op, values, given, calls_made * _CALLS_TO_COME)
        call = recipe.filled(values).call(operands, dtype, in_torch)
        workload = recipe.workload
        if calls_made or recipe is not self._stopgaps.get((workload.signature, "cpu")):
            return call
        return Counted(call, workload, partial(self.prepare, op, values, in_torch))

    def recipe(
        self, op: Operator, values: Stored, given: Sequence[Any], calls: float = 0
    ) -> tuple[Any, Operands, np.dtype]:
        """A call runs on the GPU that has its operands or the values that it reads, or else on the CPU."""
        operands = Operands.of(op, self.pattern, given)
        dtype = result_dtype(op, None if values is None else values.dtype, operands.dtypes.values())
        signature = Signature.of(op, operands.features, value_features(values), kernel_dtype(dtype))
        home = operands.home or (values if isinstance(values, GpuArray) and op.reads_values else None)
        key = signature, f"cuda:{home.device}" if home else "cpu"
        if (recipe := self._recipes.get(key) or (None if calls else self._stopgaps.get(key))) is None:
            load_pool()  # before the entries are sorted, so that the first graph builds the sort too
            workload = Workload.of(signature, self.pattern, key[1])
            tuned = self._layers.get((dtype, key[1])) if signature.transposed else None
            config, origin = dispatch.choose(
                workload, self.pin, None, 0 if tuned else calls or self.expected_calls
            )
            if origin == "default" and tuned:
                config = with_defaults(tuned, workload)  # its tasks are bands of tokens, however many
            settled = origin != "default" or tuned or calls
            recipe = keep(self._recipes if settled else self._stopgaps, key, recipe_for(workload, config))
        return recipe, operands, dtype

    def expect(self, calls: float) -> bool:
        """Returns whether that is news."""
        if is_news := calls != self.expected_calls:
            self.expected_calls = calls
            self._stopgaps.clear()
        return is_news

    def passes(self, name: str) -> Launcher:
        if name not in self._passes:
            workload = Workload.of(Signature.structural(name), self.pattern)
            self.use(workload, dispatch.choose(workload, Pin(), None, calls=1)[0])
        return self._passes[name]

    def use(self, workload: Workload, config: Config, recipe: Any = None) -> None:
        """Serve the operator's calls with this config from now on."""
        if isinstance(workload.op.formula, Structural):
            self._passes[workload.op.name] = passes_for(workload, config)
            return
        target = f"cuda:{workload.gpu.ordinal}" if workload.on_gpu else "cpu"
        self._recipes[workload.signature, target] = recipe or recipe_for(workload, config)
        if workload.signature.transposed:
            self._layers[workload.dtype, target] = config

    def __reduce__(self) -> tuple[Any, ...]:
        """Kernels are machine code for one process, so copies and pickles go without them."""
        return Structure, (self.pattern, self.pin, self.name)


class Counted:
    """A stopgap's call, which gives way to a better one when it has taken as long as that will to prepare.

    It counts for one set of values, since those that change at every call are quickest left unpacked.
    """

    def __init__(self, call: Any, workload: Workload, prepare: Callable[..., Any]) -> None:
        self._call, self._workload, self._prepare, self._made, self._due = call, workload, prepare, 0, 2.0

    @staticmethod
    def run(self: Counted, operands: Sequence[Any], out: Any) -> Any:  # as `Calls` runs it
        self._made += 1
        if self._made >= self._due:
            self._review(operands)
        call = self._call
        return call.run(call, operands, out)

    def _review(self, operands: Sequence[Any]) -> None:
        self._due = break_even(self._workload)
        if self._made >= self._due:
            self._due = math.inf
            self._call = self._prepare(operands, self._made)


class Valued:
    """A structure with values, and the calls that have been prepared for them."""

    def __init__(self, structure: Structure, stored: Stored = None, in_torch: bool = False) -> None:
        self.structure, self.stored, self.in_torch = structure, stored, in_torch
        self._calls: dict[tuple[str, str], Calls] = {}
        self.tensors: dict[str, Any] = {}  # the values in torch, by device

    def run(self, op: Operator, operands: Sequence[Any], out: Any = None) -> Any:
        if (calls := self._calls.get((op.name, op.text))) is None:
            prepare = partial(self.structure.prepare, op, self.stored, self.in_torch)
            calls = keep(self._calls, (op.name, op.text), Calls([o.name for o in op.operands], prepare))
        if (uses := USES.get()) is not None:
            uses.append(self._timed(op, calls, operands))
        return calls.run(operands, out)

    def use(self, workload: Workload, config: Config, recipe: Any = None) -> None:
        self.structure.use(workload, config, recipe)
        self._calls.clear()

    def expect(self, calls: float) -> None:
        if self.structure.expect(calls):
            self._calls.clear()

    def _timed(self, op: Operator, calls: Calls, operands: Sequence[Any]) -> WorkloadCost:
        for _ in range(2):  # the first may have a kernel to build
            start = time.perf_counter()
            calls.run(operands, None)
        seconds = time.perf_counter() - start
        workload = self.structure.recipe(op, self.stored, operands)[0].workload
        return WorkloadCost(workload, self.structure.pin, seconds, partial(self.use, workload))


def value_features(values: Stored) -> tuple[int, ...]:
    return () if values is None else values.shape[1:]
