"""Comparing what a replacement computes with what the original layer or model does."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from autosparse.dispatch import usage
from autosparse.errors import AutosparseError
from autosparse.torch.layer_kernels import SparseKernel, timing_products
from autosparse.torch.nested_objects import copy_of, tensors_in
from autosparse.torch.replacements import Replacement
from autosparse.torch.snapshot import Snapshot

# Each tolerance is a share of the output's largest element.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 0.03, "bfloat16": 0.03}


def outputs_of(result: Any) -> list[Any]:
    """Return copies of the tensors in a result, which later code may edit in place."""
    return [tensor.clone() for tensor in tensors_in(result)]


def _record_forward(module: Any, args: Any, kwargs: Any) -> tuple[list[Any], list[Any]]:
    """Call `forward` on a copy of its arguments, and return its outputs and the dtype of each kernel run."""
    args, kwargs = copy_of((args, kwargs))
    with usage.recording() as uses, timing_products() as products:
        outputs = outputs_of(module.forward(*args, **kwargs))
    layer_dtypes = [p.kernel.packed.precision for p in products if isinstance(p.kernel, SparseKernel)]
    return outputs, [use.workload.signature.dtype for use in uses] + layer_dtypes


class Comparison:
    """A comparison of outputs, within the rounding of the least precise dtype that the model has used.

    An output's own dtype does not tell: a bfloat16 product plus a float32 bias is float32.
    """

    def __init__(self) -> None:
        self._tolerance = 0.0

    def watch(self, model: Any) -> None:
        """Add hooks that note the dtypes that go into and come out of each module."""
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                module.register_forward_hook(self._note_call, prepend=True)

    def allow_for(self, dtype: Any) -> None:
        """Widen the tolerance to that of a torch or NumPy dtype."""
        self._tolerance = max(self._tolerance, _TOLERANCES.get(str(dtype).removeprefix("torch."), 0.0))

    def _note_call(self, module: Any, args: Any, result: Any) -> None:
        for tensor in tensors_in((args, result)):
            self.allow_for(tensor.dtype)
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                self.allow_for(torch.get_autocast_dtype(device))

    def difference(self, actual: list[Any], expected: list[Any]) -> str | None:
        """Describe how two lists of outputs differ, or return None if they match."""
        if len(actual) != len(expected):
            return f"output had {len(actual)} tensors, and not {len(expected)}"
        for ours, theirs in zip(actual, expected, strict=True):
            if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                ours_is, theirs_is = (f"{t.dtype} {tuple(t.shape)}" for t in (ours, theirs))
                return f"output was {ours_is}, and not {theirs_is}"
            if theirs.is_floating_point() and theirs.numel():
                allowed = self._tolerance * float(theirs.nan_to_num(0, 0, 0).abs().max())
                if not torch.allclose(ours, theirs, 0, allowed, equal_nan=True):
                    return f"output differed by {float((ours - theirs).abs().max()):.2g}"
        return None


class LayerCheck:
    """A check that runs a layer's replacement before each of its calls, from the same state and inputs."""

    def __init__(self, module: Any, replacement: Replacement) -> None:
        self.module, self.replacement = module, replacement
        self._called, self._ran_a_kernel = False, False
        self._failure: str | None = None
        self._outputs: list[list[Any]] = []  # of the replacement, for each call that is under way

    @property
    def passed(self) -> bool:
        return self._ran_a_kernel and not self._failure

    @property
    def reason(self) -> str:
        if not self._called:
            return "the example did not call it; give one that does, or name another method="
        if self._failure:
            return f"its {self._failure}"
        if self._ran_a_kernel:
            return "its output matches"
        return self.replacement.remark(self.module) or (
            "the kernels do not cover the example's inputs on this device"
        )

    def attach(self, comparison: Comparison) -> None:
        """Add the hooks that check the layer while the model runs."""
        self.module.register_forward_pre_hook(partial(self._run_replacement, comparison), with_kwargs=True)
        self.module.register_forward_hook(partial(self._compare, comparison), prepend=True)

    def _run_replacement(self, comparison: Comparison, module: Any, args: Any, kwargs: Any) -> None:
        self._called = True
        snapshot = Snapshot(module)
        outputs: list[Any] = []
        _, original_uses = _record_forward(module, args, kwargs)  # a part of it may run kernels already
        snapshot.restore()
        self.replacement.convert(module)
        try:
            outputs, uses = _record_forward(module, args, kwargs)
        except AutosparseError as error:
            self._failure = f"call failed: {error}"
        else:
            self._ran_a_kernel |= len(uses) > len(original_uses)
            for dtype in uses:
                comparison.allow_for(dtype)
        snapshot.restore()
        self._outputs.append(outputs)

    def _compare(self, comparison: Comparison, module: Any, args: Any, result: Any) -> None:
        outputs = self._outputs.pop()
        self._failure = self._failure or comparison.difference(outputs, tensors_in(result))
