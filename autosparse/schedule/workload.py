"""A job to find a kernel for: everything that a record in the log is keyed by."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import cast

import numpy as np

from autosparse.errors import InputError, InputTypeError
from autosparse.hardware.devices import Cpu, Gpu, allowed_threads, device_for
from autosparse.matrix.features import Features
from autosparse.matrix.pattern import Pattern
from autosparse.ops import Operator
from autosparse.ops.formulas import Shape
from autosparse.schedule.signature import Signature

MAX_THREADS = 256  # the mailboxes in runtime/pool.ll


@dataclass(frozen=True)
class Workload:
    signature: Signature
    pattern: Pattern
    device: Cpu | Gpu
    threads: int  # allowed; a config may use fewer

    @classmethod
    def of(
        cls,
        signature: Signature,
        pattern: Pattern,
        target: str | Cpu | Gpu = "cpu",
        threads: int | None = None,
    ) -> Workload:
        """Check a user's arguments and fill in the machine's."""
        if signature.op.name != "reshape":
            pattern.require_matrix(signature.op.name)
        if isinstance(device := target if isinstance(target, Cpu | Gpu) else device_for(target), Cpu):
            return cls(signature, pattern, device, thread_limit(threads))
        if threads is not None:
            raise InputError(f"threads is for the CPU, and means nothing on a GPU; got {threads!r}")
        if signature.dtype.kind == "c":
            raise InputTypeError(f"dtype must be real on a GPU, got {signature.dtype}")
        return cls(signature, pattern, device, 1)

    @property
    def on_gpu(self) -> bool:
        return isinstance(self.device, Gpu)

    @property
    def cpu(self) -> Cpu:
        return cast(Cpu, self.device)

    @property
    def gpu(self) -> Gpu:
        return cast(Gpu, self.device)

    @property
    def op(self) -> Operator:
        return self.signature.op

    @property
    def dtype(self) -> np.dtype:
        return self.signature.dtype

    @cached_property
    def features(self) -> Features:
        return Features.of(self.pattern)

    @cached_property
    def operand_shapes(self) -> dict[str, Shape]:
        """At the nominal width, if the kernel is for any."""
        formula, features = self.op.formula, self.signature.nominal
        return {o.name: formula.operand_shape(o, features[o.name], self.pattern) for o in self.op.operands}

    @property
    def result_shape(self) -> Shape:
        return self.op.formula.result_shape(self.signature.result_features, self.operand_shapes, self.pattern)


def thread_limit(threads: int | None) -> int:
    if threads is None:
        return min(allowed_threads(), MAX_THREADS)
    if not isinstance(threads, Integral) or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be 1 to {MAX_THREADS}, got {threads!r}")
    return int(threads)
