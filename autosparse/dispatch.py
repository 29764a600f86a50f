"""From a workload to a kernel, without measuring."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from operator import setitem
from typing import Any

import numpy as np

from autosparse.codegen.cpu import load_code
from autosparse.errors import InputError, LogError
from autosparse.formats.layout import Layout, lay_out
from autosparse.knobs import Config
from autosparse.records.location import Database, exists
from autosparse.runtime.kernel import Kernel, Origin
from autosparse.runtime.program import Code, Program
from autosparse.schedule.defaults import default_config, require_memory, sensible_configs, with_defaults
from autosparse.schedule.knobs import checked
from autosparse.schedule.pin import Pin
from autosparse.schedule.plan import Plan
from autosparse.workload import Workload


@dataclass(frozen=True)
class Recipe:
    """Code and a packed pattern, which lack only the values."""

    plan: Plan
    origin: Origin
    code: Code | None  # None where there is nothing to multiply
    layout: Layout

    @classmethod
    def of(cls, workload: Workload, config: Config, origin: Origin) -> Recipe:
        require_memory(config, workload)
        plan = Plan.of(workload, config)
        code = load_code(plan.spec) if workload.pattern.nnz and workload.width else None
        return cls(plan, origin, code, lay_out(workload.pattern, plan.arrangement))

    def program(self, sorted_values: np.ndarray) -> Program:
        if self.code is None:
            return lambda dense, out, beside_torch=False: setitem(out, ..., self.plan.workload.op.identity)
        return self.code.bind(self.plan, self.layout, sorted_values)

    def kernel(self, sorted_values: np.ndarray) -> Kernel:
        workload = self.plan.workload

        def exact() -> Program:
            return build_program(workload, default_config(workload), sorted_values)

        return Kernel(self.plan, self.origin, self.program(sorted_values), exact)


def build_program(workload: Workload, config: Config, sorted_values: np.ndarray) -> Program:
    return Recipe.of(workload, config, "default").program(sorted_values)


def choose(workload: Workload, pin: Pin, db: Database) -> Recipe:
    """The logged best, or else a default. A log that cannot be read only costs speed."""
    if logged := _logged_best(workload, pin, db):
        return Recipe.of(workload, with_defaults(logged, workload), "measured")
    if pin.admits(default := default_config(workload)):
        return Recipe.of(workload, default, "default")
    return Recipe.of(workload, sensible_configs(workload, pin)[0], "default")


def from_config(workload: Workload, pin: Pin, config: Mapping[str, Any] | str) -> Recipe:
    """The user's own config, with defaults for the knobs that it leaves out."""
    if config == "default":
        return Recipe.of(workload, default_config(workload), "default")
    if not isinstance(config, Mapping):
        raise InputError(f"config must be a Config or 'default', got {config!r}")
    choices = checked({"format": pin.formats[0], **pin.knobs, **config})
    if not pin.admits(choices):
        raise InputError(
            f"{choices} disagrees with the pinned format {pin.name!r} {dict(pin.knobs) or ''}".strip()
        )
    return Recipe.of(workload, with_defaults(choices, workload), "default")


def _logged_best(workload: Workload, pin: Pin, db: Database) -> Config | None:
    try:
        if not exists(db):  # spares importing SQLAlchemy
            return None
        from autosparse.records.queries import best_record

        record = best_record(db, workload, pin)
    except LogError as error:
        warnings.warn(f"autosparse is using its default kernel: {error}", stacklevel=1)
        return None
    return record.config if record else None
