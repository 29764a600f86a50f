"""The contract between a back end and the rest of autosparse."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from autosparse.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from autosparse.backends.spec import KernelSpec
    from autosparse.formats import Format
    from autosparse.knobs import Config, Knob, Value
    from autosparse.measure.bench import Bench
    from autosparse.measure.locks import DeviceLock
    from autosparse.ops import Operator, registry
    from autosparse.ops.formulas import Formula
    from autosparse.ops.structural import Launcher
    from autosparse.runtime.call import Call
    from autosparse.runtime.operands import ArrayType, Operands
    from autosparse.runtime.values import Values
    from autosparse.schedule.partial_config import PartialConfig
    from autosparse.schedule.workload import Workload

SEARCH_SPACES = Path(__file__).parents[1] / "search_spaces"


class Plan(Protocol):
    """What a config asks of the code generator and of the packer."""

    @property
    def config(self) -> Config: ...

    @property
    def spec(self) -> KernelSpec: ...


@dataclass(frozen=True, eq=False)
class PackedKernel:
    """A kernel's code with a packed pattern. It lacks only the values, so tensors share it."""

    workload: Workload
    plan: Any  # these three are the back end's own: what its `plan`, `compile` and `pack` returned
    code: Any
    layout: Any


class BoundKernel(Protocol):
    """A packed kernel with one set of values."""

    def prepare(self, operands: Operands, dtype: np.dtype) -> Call:
        """Return the call for operands of these types, which gives a result of this dtype."""


class Backend(Protocol):
    """Everything that depends on the kind of device. Other code asks this, and never tests the device.

    A kernel is made in four steps:

        plan     workload and config -> a spec for the code generator, and options for the packer
        compile  plan -> code, which holds nothing of the matrix and is cached
        pack     pattern and plan -> the arrays that the code reads
        bind     those and the values -> a kernel that prepares calls

    A back end is the `BACKEND` of `backends/NAME/backend.py`, where NAME is its devices' `backend`.
    It overrides the abstract methods, and any others whose defaults do not suit it.
    """

    label: str  # as error messages name its devices
    spaces: Path  # the folder of its search spaces

    # Configs

    @property
    @abstractmethod
    def knobs(self) -> Sequence[Knob]:
        """The schedule's knobs. Each may depend on the format and on the knobs before it."""

    @abstractmethod
    def supports(self, format: Format, formula: Formula) -> bool:
        """Return whether it can run the formula on the format, to judge by what each says of itself."""

    @abstractmethod
    def partial_config(self, workload: Workload, chosen: Mapping[str, Any]) -> PartialConfig:
        """Return what its knobs' `applies` and `fit` functions are given."""

    @abstractmethod
    def default(self, workload: Workload) -> Config:
        """Return the config for plain CSR, which must need no features of the matrix."""

    @abstractmethod
    def usual_schedule(self, partial_config: Any, row_mean: float) -> dict[str, Value]:
        """Return knob values that suit the chosen format, for rows of this mean length."""

    @abstractmethod
    def usual_format_knobs(self, format: type[Format], workload: Workload) -> dict[str, Value]:
        """Return the knob values with which a format is first tried."""

    # Searching

    @abstractmethod
    def variations(self, config: Config, workload: Workload) -> Iterable[dict[str, Value]]:
        """Return changes to a config that often pay on matrices with these features."""

    def suggestions(self, workload: Workload) -> list[dict[str, Value]]:
        """Return changes to the default that this matrix calls for, such as storing its own blocks."""
        return []

    def is_worth_timing(self, config: Config, workload: Workload) -> bool:
        return True

    def own_space(self, op: Operator) -> registry.Space:
        """Return the search space that came with a user's operator, if it is meant for this back end."""
        return None

    def break_even(self, workload: Workload) -> float:
        """Return how many calls of the default take as long as it does to make a better kernel."""
        return math.inf

    def setup_in_calls(self, config: Config, workload: Workload) -> float:
        """Return the time to pack and compile a config, in calls of the default."""
        return 0.0

    @abstractmethod
    def reserve(self, lock: DeviceLock, workload: Workload) -> bool:
        """Lock the hardware that a measurement needs. Return False while another run has it."""

    @abstractmethod
    def bench(self, workload: Workload, seed: int) -> Bench:
        """Return what verifies and times the workload's candidates. This runs in the measuring process."""

    def builds_at_once(self) -> int:
        """Return how many candidates `Bench.prebuild` should be given at a time."""
        return 1

    # Kernels

    @abstractmethod
    def plan(self, workload: Workload, config: Config) -> Plan: ...

    @abstractmethod
    def compile(self, workload: Workload, plan: Any) -> Any: ...

    @abstractmethod
    def pack(self, workload: Workload, plan: Any) -> Any: ...

    @abstractmethod
    def bind(self, kernel: PackedKernel, values: Values) -> BoundKernel: ...

    def build(self, workload: Workload, config: Config) -> PackedKernel:
        """Plan, compile and pack."""
        plan = self.plan(workload, config)
        return PackedKernel(workload, plan, self.compile(workload, plan), self.pack(workload, plan))

    def bind_per_call(self, kernel: PackedKernel, values: ArrayType) -> BoundKernel | None:
        """Return the kernel with its values as the first operand of each call, if it needs them unpacked.

        Values on the host come in row order if the signature `packs_values`, and all others as given.
        """
        return None

    def prepare_unpacked(
        self, workload: Workload, choices: Config | None, operands: Operands, dtype: np.dtype
    ) -> Any:
        """Return a call that also takes a `DeviceCsr`, for a pattern of which the host knows only the size.

        Any values are its first operand. `choices` are those of a tuned CSR config.
        """
        raise InputError(f"a pattern for {self.label} must be on the host")

    def is_compiled(self, workload: Workload, config: Config) -> bool:
        """Return False if a config's code would take long enough to compile that other code should serve."""
        return True

    @abstractmethod
    def source(self, plan: Any) -> str:
        """Return the generated code, for people to read."""

    def export(self, kernel: PackedKernel, values: Values) -> bytes:
        """Return the contents of a file that `load_kernel` reads."""
        raise InputError(f"only a CPU kernel can be exported, and not one for {self.label}")

    @abstractmethod
    def passes(self, workload: Workload, config: Config) -> Launcher:
        """Return what runs the passes of an operator that moves entries."""

    def routine(self, workload: Workload, config: Config) -> Any:
        """Return what runs an operator with loops of its own."""
        raise InputError(f"{workload.op.label} does not run on {self.label}")

    @abstractmethod
    def reduce_segments(self, op: Operator, data: Any, indices: Any, ids: Any, rows: int) -> Any:
        """Run a segment function. Return None if an index or id is out of place."""
