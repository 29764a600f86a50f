"""Running the passes of a structural operator on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from autosparse.backends.cuda.launcher import Launcher
from autosparse.backends.cuda.plan import PassSpec
from autosparse.backends.cuda.program import Load
from autosparse.hardware.devices import Gpu
from autosparse.ops.structural import kinds_of
from autosparse.runtime.gpu_arrays import DriverArray, GpuArray


@dataclass(frozen=True)
class GpuPasses:
    load: Load
    gpu: Gpu
    tasks: int = 4096

    def beside(self, torch: bool) -> "GpuPasses":
        return self

    def __call__(self, function: Callable[..., Any], tasks: int, *args: Any) -> int:
        """Run a pass on arrays of the host, which go to the GPU and come back if the pass changed them."""
        like = DriverArray(self.gpu.ordinal)
        copies = [like.upload(given) if isinstance(given, np.ndarray) else given for given in args]
        result = self.run(like, function, tasks, *copies)
        for array, copy in zip(args, copies, strict=True):
            if isinstance(copy, GpuArray) and not np.array_equal(after := copy.to_numpy(), array):
                array[...] = after
        return result

    def run(self, like: GpuArray, function: Callable[..., Any], tasks: int, *args: Any) -> int:
        """Run a pass on GPU arrays, on the current stream of `like`, and wait for its result."""
        binary = self.load(PassSpec(function, kinds_of(args), self.gpu.arch))
        results = like.upload(np.zeros(1, np.int64))
        arguments = {"tasks": tasks, "results": results.address}
        for n, given in enumerate(args):
            if given is not None:
                arguments[f"argument{n}"] = given.address if isinstance(given, GpuArray) else int(given)
        Launcher(binary, like.device, {"tasks": tasks}, arguments, [])(like.stream, [])
        return results.to_numpy().item()
