"""The arguments that `tune`, `compile` and `best` share, checked, and the kernel that they lead to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from autosparse.api.kernel import Kernel, Origin
from autosparse.api.tensor import SparseTensor, as_tensor
from autosparse.backends.cpu.backend import passes_for, recipe_for
from autosparse.backends.defaults import with_defaults
from autosparse.dispatch import choice as dispatch
from autosparse.dispatch.structure import value_features
from autosparse.dtypes import is_integer, numpy_dtype, promote
from autosparse.errors import InputError, InputTypeError
from autosparse.knobs import Config
from autosparse.ops import operator_named
from autosparse.ops.structural import Structural
from autosparse.ops.terms import VALUE
from autosparse.records.location import Database
from autosparse.runtime.call import Calls
from autosparse.runtime.gpu_arrays import on_host
from autosparse.runtime.operands import Operands
from autosparse.runtime.torch_tensors import is_traced
from autosparse.schedule.pin import Pin
from autosparse.schedule.signature import Signature, kernel_dtype, requested, result_dtype
from autosparse.schedule.workload import Workload


@dataclass(frozen=True)
class KernelRequest:
    tensor: SparseTensor
    workload: Workload
    pin: Pin
    params: Mapping[str, Any]  # the operator's own
    open_dtype: bool = False  # whether neither the caller nor floating values have settled it

    @classmethod
    def of(
        cls,
        name: str,
        A: Any,
        *,
        width: Any,
        dtype: DTypeLike | None,
        format: str | None,
        params: Mapping[str, Any],
        **where: Any,
    ) -> KernelRequest:
        tensor = as_tensor(A)
        op, features = requested(name, width, params)
        own = {key: value for key, value in params.items() if key in operator_named(name).defaults}
        pin = tensor.structure.pin if format in (None, tensor.structure.pin.name) else Pin.of(format)
        if isinstance(op.formula, Structural):
            return cls(tensor, Workload.of(Signature.structural(name), tensor.pattern, **where), Pin(), own)
        if (heads := features.pop(VALUE.name, None)) and heads != value_features(tensor.stored):
            tensor = _with_heads(tensor, heads)
        signature = Signature.of(
            op, features, value_features(tensor.stored), _dtype(tensor, op.reads_values, dtype)
        )
        open_dtype = dtype is None and (
            not op.reads_values or tensor.stored is None or is_integer(tensor.dtype)
        )
        return cls(tensor, Workload.of(signature, tensor.pattern, **where), pin, own, open_dtype)

    def kernel(self, config: Config, origin: Origin, *, keep: bool = False) -> Kernel:
        """With `keep`, it also serves the operator's function on this tensor."""
        tensor, workload = self.tensor, self.workload
        structural = isinstance(workload.op.formula, Structural)
        recipe = None if structural else recipe_for(workload, config)
        if keep and not (structural and workload.on_gpu):  # patterns are on the host
            tensor.valued.use(workload, config, recipe)
        run = self._rearranging(config) if recipe is None else self._computing(config, recipe)
        return Kernel(workload.signature, config, origin, run)

    def chosen_kernel(self, calls: float, db: Database = None) -> Kernel:
        return self.kernel(*dispatch.choose(self.workload, self.pin, db, calls))

    def adopt(self, config: Config) -> None:
        self.tensor.valued.use(self.workload, config)

    def _rearranging(self, config: Config) -> Any:
        definition, passes = operator_named(self.workload.op.name), passes_for(self.workload, config)

        def run(args: Sequence[Any], out: Any) -> Any:
            if out is not None or len(args) > len(definition.defaults):
                takes = ", ".join(definition.defaults) or "no argument"
                raise InputTypeError(f"this {definition.name} kernel takes {takes}, and no out")
            op = definition.bind(0, **{**self.params, **dict(zip(definition.defaults, args, strict=False))})
            return self.tensor.rearranged(op.formula, passes)  # type: ignore[arg-type]

        return run

    def _computing(self, config: Config, recipe: Any) -> Any:
        tensor, workload, definition = self.tensor, self.workload, operator_named(self.workload.op.name)
        declared, filled = workload.signature, {workload.signature: recipe.filled(tensor.stored)}

        def prepare(given: Sequence[Any]) -> Any:
            op = (
                declared.op
                if len(given) == len(declared.op.operands)
                else definition.bind(len(given), **self.params)
            )
            operands = Operands.of(op, tensor.pattern, given)
            dtype, wanted = declared.dtype, declared
            if self.open_dtype:
                dtype = result_dtype(op, getattr(tensor.stored, "dtype", None), operands.dtypes.values())
                wanted = declared.of_dtype(kernel_dtype(dtype))
            wanted.require(operands.features, operands.dtypes)
            signature = wanted.serving(op, operands.features, value_features(tensor.stored))
            if signature not in filled:
                sibling = replace(workload, signature=signature)
                filled[signature] = recipe_for(sibling, with_defaults(config, sibling)).filled(tensor.stored)
            return filled[signature].call(operands, dtype, tensor.in_torch)

        calls = Calls([operand.name for operand in definition.operands], prepare)

        def run(operands: Any, out: Any) -> Any:
            if is_traced(tensor.tracked, *operands):
                if (result := tensor.as_torch_op(definition.name, operands, out, params)) is not None:
                    return result
                tensor.refuse_gradient(declared.op)
            result = calls.run(operands, out)
            return tensor.holding(result) if is_sparse and out is None else result

        params, is_sparse = dict(self.params), declared.op.formula.sparse
        return run


def _dtype(tensor: SparseTensor, reads_values: bool, dtype: DTypeLike | None) -> np.dtype:
    if dtype is None and not reads_values:
        return np.dtype(np.float32)
    if dtype is None:
        return promote([tensor.dtype, np.dtype(np.float32)]) if is_integer(tensor.dtype) else tensor.dtype
    wanted = numpy_dtype(dtype)
    lost = tensor.dtype.kind == "c" != wanted.kind or (is_integer(wanted) and not is_integer(tensor.dtype))
    if lost and reads_values and tensor.stored is not None:
        raise InputTypeError(f"dtype must be able to hold the matrix's {tensor.dtype} values, got {wanted}")
    return wanted


def _with_heads(tensor: SparseTensor, heads: Any) -> SparseTensor:
    """Each value once for every head."""
    if features := value_features(tensor.stored) or None in heads:
        raise InputError(f"heads must be the shape of the values' features, {features or ()}; got {heads}")
    values = np.ones(tensor.nnz, np.float32) if tensor.stored is None else on_host(tensor.stored)
    return tensor.with_values(np.broadcast_to(values.reshape(-1, *[1] * len(heads)), (tensor.nnz, *heads)))
