"""What the CPU's routines share."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from autosparse.backends.cpu import modules
from autosparse.backends.cpu.passes import Passes
from autosparse.knobs import Config, Value
from autosparse.ops.structural import kinds_of
from autosparse.runtime.pool import Code
from autosparse.schedule.workload import Workload


@dataclass(frozen=True)
class NamedPass:
    """A pass in `codegen/`. It goes by its name, since only the process that compiles it may import TVM."""

    name: str  # of its module and function
    options: tuple[tuple[str, Value], ...]  # which decide its code
    arguments: tuple[str, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "__qualname__", repr(self))  # by which a pass is cached

    def __call__(self, builder: Any, *arguments: Any) -> Any:
        from autosparse.backends.cpu.codegen import routines

        given = dict(self.options) | dict(zip(self.arguments, arguments, strict=True))
        return routines.emit(self.name, builder, given)


_named_pass = functools.cache(NamedPass)


class CpuRoutine(ABC):
    """A routine under one config."""

    def __init__(self, workload: Workload, config: Config) -> None:
        self.config, self.dtype, self.threads = config, workload.dtype, config["threads"]
        self.device = workload.cpu
        self.passes = Passes(
            functools.partial(modules.load_pass, workload.cpu),
            self.threads,
            self.threads * config.get("chunks", 1),
            follows_limits=workload.follows_limits,
        )

    @staticmethod
    @abstractmethod
    def usual_schedule(workload: Workload) -> dict[str, Value]:
        """Return the knob values that suit the workload, in microseconds and without its features."""

    @staticmethod
    @abstractmethod
    def variations(config: Config) -> list[dict[str, Value]]:
        """Return the changes that a search tries first."""

    @staticmethod
    def is_worth_timing(config: Config, workload: Workload) -> bool:
        return True

    def launch(
        self, name: str, tasks: int, arguments: Mapping[str, Any], in_torch: bool, **options: Value
    ) -> int:
        """Run a pass, which gets its options and its arguments by name."""
        function = _named_pass(name, tuple(options.items()), tuple(arguments))
        return self.passes.beside(in_torch)(function, tasks, *arguments.values())

    def load(self, name: str, arguments: Mapping[str, Any], **options: Value) -> Code:
        """Return the code of a pass, for arguments like these."""
        function = _named_pass(name, tuple(options.items()), tuple(arguments))
        return self.passes.load(function, kinds_of(list(arguments.values())))
