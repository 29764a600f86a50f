"""Running the passes of a structural operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autosparse.ops.structural import Kinds, kinds_of
from autosparse.runtime import shutdown
from autosparse.runtime.launch import Code


@dataclass(frozen=True)
class Passes:
    load: Callable[[Callable[..., Any], Kinds], Code]
    threads: int
    tasks: int
    beside_torch: bool = False

    def beside(self, torch: bool) -> "Passes":
        return replace(self, beside_torch=True) if torch else self

    def __call__(self, function: Callable[..., Any], tasks: int, *args: Any) -> int:
        return self._launch(self.load(function, kinds_of(args)), tasks, args)

    @shutdown.calls_kernels
    def _launch(self, code: Code, tasks: int, args: Sequence[Any]) -> int:
        if shutdown.exiting_thread:
            shutdown.park()
        run = code.pool.launchers[self.beside_torch]
        return run(code.task, tasks, min(self.threads, tasks), *[a for a in args if a is not None])
