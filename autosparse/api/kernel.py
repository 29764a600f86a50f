"""What `tune` and `compile` return: an operator prepared for one matrix."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn

from autosparse.errors import InputTypeError
from autosparse.knobs import Config
from autosparse.schedule.signature import Signature
from autosparse.schedule.words import call_name, describe

Origin = Literal["measured", "predicted", "default"]


class Kernel:
    """`k(X)` gives what the operator's function gives for its matrix and X. `k(X, out=Y)` writes it to Y.

    Any number of threads may call one kernel at the same time.
    """

    def __init__(
        self, signature: Signature, config: Config, origin: Origin, run: Callable[[Sequence[Any], Any], Any]
    ) -> None:
        self.config, self.origin = config, origin
        self.op, self.dtype, self.width = signature.op.name, signature.dtype, signature.width
        self.params = signature.params
        self._run = run

    def __call__(self, *operands: Any, out: Any = None) -> Any:
        return self._run(operands, out)

    def __reduce__(self) -> NoReturn:
        raise InputTypeError("a kernel is machine code for one process: pickle the matrix, and compile again")

    def __repr__(self) -> str:
        call = call_name(self.op, self.params, self.width, self.dtype.name)
        return f"<Kernel {call}, {self.origin}: {describe(self.config)}>"
