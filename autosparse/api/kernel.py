"""What `tune` and `compile` return: an operator prepared for one matrix."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from autosparse.api.tensor import as_tensor
from autosparse.api.tracing import torch_routing
from autosparse.api.triangular import solve_calls
from autosparse.backends import backend_for
from autosparse.backends.defaults import with_defaults
from autosparse.dispatch.choice import Origin
from autosparse.dispatch.fixed import FixedConfig
from autosparse.dispatch.kernel_cache import Binder
from autosparse.errors import InputTypeError
from autosparse.knobs import Config
from autosparse.matrix.pattern import Pattern
from autosparse.ops import operator_named
from autosparse.ops.structural import Structural
from autosparse.runtime.call_cache import CallCache
from autosparse.runtime.torch_tensors import is_traced
from autosparse.schedule.signature import Signature
from autosparse.schedule.words import call_name, describe
from autosparse.schedule.workload import Workload

if TYPE_CHECKING:
    from autosparse.api.request import KernelRequest


class Kernel:
    """`k(X)` gives what the operator's function gives for its matrix and X. `k(X, out=Y)` writes it to Y.

    Any number of threads may call one kernel at the same time.
    """

    def __init__(self, request: KernelRequest, config: Config, origin: Origin) -> None:
        signature = request.workload.signature
        self.config, self.origin = config, origin
        self.op, self.dtype, self.width = signature.op.name, signature.dtype, signature.width
        self.params = signature.params
        self._tensor, self._workload = request.tensor, request.workload
        self._definition, self._own_params = operator_named(self.op), dict(request.params)

    def __call__(self, *operands: Any, out: Any = None) -> Any:
        raise NotImplementedError

    def serve_functions(self) -> None:
        """Make the operator's function on the same tensor use this config too."""
        self._tensor.structure.dispatcher.adopt(self._workload, self.config)

    def __reduce__(self) -> NoReturn:
        raise InputTypeError("a kernel is machine code for one process: pickle the matrix, and compile again")

    def __repr__(self) -> str:
        call = call_name(self.op, self.params, self.width, self.dtype.name)
        return f"<Kernel {call}, {self.origin}: {describe(self.config)}>"


class ComputingKernel(Kernel):
    def __init__(self, request: KernelRequest, config: Config, origin: Origin) -> None:
        super().__init__(request, config, origin)
        self._packed = backend_for(self._workload.device).build(self._workload, config)
        binder = Binder(FixedConfig(self._packed, config, request.follows_dtype), self._tensor.stored)
        self._kernels, self._bound = CallCache(binder.prepare), binder.bind(self._packed)
        self._operator = request.op
        # The latest call on one NumPy array, whose lookup would take as long as a small product.
        self._latest: tuple[Any, Any, Any] = None, None, None

    def __call__(self, *operands: Any, out: Any = None) -> Any:
        shape, dtype, call = self._latest
        array = operands[0] if len(operands) == 1 else None
        if type(array) is np.ndarray and array.dtype is dtype and array.shape == shape:
            return call.run(operands, out)
        op, tensor = self._operator, self._tensor
        if len(operands) != len(op.operands):  # with or without an optional one
            op = self._definition.bind(len(operands), **self._own_params)
        if tensor.stored.tensor is not None or is_traced(*operands):
            return torch_routing().call(tensor, op, operands, out, {}, self._kernels)
        if type(array) is np.ndarray and not op.formula.sparse:
            self._latest = array.shape, array.dtype, self._kernels.prepared(op, operands)
        return tensor.run(self._kernels, op, operands, out)

    def serve_functions(self) -> None:
        self._tensor.structure.dispatcher.adopt(self._workload, self.config, self._packed)


class StructuralKernel(Kernel):
    """The kernel of an operator that moves entries. It takes the function's other argument."""

    def __call__(self, *arguments: Any, out: Any = None) -> Any:
        definition, workload = self._definition, self._workload
        if out is not None or len(arguments) > len(definition.defaults):
            takes = ", ".join(definition.defaults) or "no argument"
            raise InputTypeError(f"this {definition.name} kernel takes {takes}, and no out")
        params = self._own_params | dict(zip(definition.defaults, arguments, strict=False))
        formula = cast(Structural, definition.bind(0, **params).formula)
        return self._tensor.rearranged(formula, backend_for(workload.device).passes(workload, self.config))


class ProductKernel(Kernel):
    """The kernel of `spgemm`. It takes any sparse B, and its dtype from the two matrices."""

    def __call__(self, *operands: Any, out: Any = None) -> Any:
        if out is not None or len(operands) != 1:
            raise InputTypeError("this spgemm kernel takes B, and no out")
        return self._tensor.times(
            as_tensor(operands[0]), functools.partial(_routine, self._workload, self.config)
        )


class SolveKernel(Kernel):
    """The kernel of `solve_triangular`. It takes any number of vectors, of any dtype."""

    def __init__(self, request: KernelRequest, config: Config, origin: Origin) -> None:
        super().__init__(request, config, origin)
        solver_for = functools.cache(functools.partial(_routine, self._workload, config))
        self._calls = solve_calls(self._tensor.pattern, self._tensor.stored, solver_for)

    def __call__(self, *operands: Any, out: Any = None) -> Any:
        if len(operands) != 1:
            raise InputTypeError(f"this solve_triangular kernel takes b; got {len(operands)} operands")
        return self._tensor.solve(self._workload.op, operands[0], out, self._calls)


def _routine(tuned: Workload, config: Config, signature: Signature, other: Pattern | None = None) -> Any:
    """Return a routine for a call that may differ from the tuned one, under the nearest config."""
    workload = replace(tuned, signature=signature, other=other)
    return backend_for(workload.device).routine(workload, with_defaults(config, workload))
