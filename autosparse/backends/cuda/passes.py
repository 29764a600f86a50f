"""Running the passes of a structural operator on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from autosparse.backends.cuda.plan import PassSpec
from autosparse.backends.cuda.program import Load, launch
from autosparse.hardware.devices import Gpu
from autosparse.ops.structural import kinds_of
from autosparse.runtime.gpu_arrays import GpuArray, OwnArray


@dataclass(frozen=True)
class GpuPasses:
    load: Load
    gpu: Gpu
    tasks: int = 4096

    def beside(self, torch: bool) -> "GpuPasses":
        return self

    def __call__(self, function: Callable[..., Any], tasks: int, *args: Any) -> int:
        """A pattern is on the host, so its arrays go to the GPU, and come back if the pass changed them."""
        home = OwnArray(self.gpu.ordinal)
        copies = [home.upload(a) if isinstance(a, np.ndarray) else a for a in args]
        result = self.run(home, function, tasks, *copies)
        for array, copy in zip(args, copies, strict=True):
            if isinstance(copy, GpuArray) and not np.array_equal(after := copy.to_numpy(), array):
                array[...] = after
        return result

    def run(self, home: GpuArray, function: Callable[..., Any], tasks: int, *args: Any) -> int:
        """On arrays that are there already. It waits for the result."""
        task = self.load(PassSpec(function, kinds_of(args), self.gpu.arch))
        results = home.upload(np.zeros(1, np.int64))
        launch(task, home, tasks, results, *(a for a in args if a is not None))
        return results.to_numpy().item()
