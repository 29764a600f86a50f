"""The kernel of `tune` and `compile`, whose config never changes."""

from __future__ import annotations

from dataclasses import replace

from autosparse.backends import backend_for
from autosparse.backends.base import PackedKernel
from autosparse.backends.defaults import with_defaults
from autosparse.dispatch.dispatcher import SelectedKernel
from autosparse.knobs import Config
from autosparse.ops import Operator
from autosparse.runtime.operands import Operands
from autosparse.runtime.values import Values
from autosparse.schedule.signature import precision_for


class FixedConfig:
    """Selects one config for every call, and refuses operands that it was not made for."""

    def __init__(self, kernel: PackedKernel, config: Config, follows_dtype: bool) -> None:
        """With `follows_dtype`, operands of another dtype get the same config in theirs."""
        self._workload, self._config, self._follows_dtype = kernel.workload, config, follows_dtype
        self.pattern = kernel.workload.pattern
        self._kernels = {kernel.workload.signature: kernel}

    def select(self, op: Operator, operands: Operands, values: Values) -> SelectedKernel:
        declared, dtype = self._workload.signature, self._workload.precision.result
        if self._follows_dtype:
            dtype = op.formula.result_dtype(values.dtype, operands.dtypes.values())
            declared = declared.with_precision(precision_for(dtype))
        declared.require(operands.features, operands.dtypes)
        signature = declared.serving(op, operands.features, values.features)
        if signature not in self._kernels:
            workload = replace(self._workload, signature=signature)
            config = with_defaults(self._config, workload)
            self._kernels[signature] = backend_for(workload.device).build(workload, config)
        return SelectedKernel(self._kernels[signature], dtype)
