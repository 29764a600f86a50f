"""Running the passes of a structural operator."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autosparse.hardware.threads import current_limit
from autosparse.ops.structural import Kinds, kinds_of
from autosparse.runtime.pool import Code


@dataclass(frozen=True)
class Passes:
    load: Callable[[Callable[..., Any], Kinds], Code]
    threads: int
    tasks: int
    beside_torch: bool = False
    follows_limits: bool = False

    def beside(self, torch: bool) -> "Passes":
        return replace(self, beside_torch=True) if torch else self

    def __call__(self, function: Callable[..., Any], tasks: int, *args: Any) -> int:
        given = [a if isinstance(a, np.ndarray) else int(a) for a in args if a is not None]
        threads = min(self.threads, tasks, current_limit() if self.follows_limits else tasks)
        return self.load(function, kinds_of(args)).run(self.beside_torch, tasks, threads, *given)
