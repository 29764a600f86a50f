"""From a workload to a config, without measuring."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from autosparse.backends import backend_for
from autosparse.backends.configs import checked
from autosparse.backends.defaults import default_config, usual_config, with_defaults
from autosparse.dispatch import lookups
from autosparse.errors import InputError
from autosparse.knobs import Config
from autosparse.records.location import Database
from autosparse.runtime.values import Values
from autosparse.schedule.memory import require_memory
from autosparse.schedule.pin import Pin
from autosparse.schedule.workload import Workload

Origin = Literal["measured", "predicted", "default"]

_AS_GOOD_AS_INFINITE = 1e30  # calls


def choose(
    workload: Workload, pin: Pin, db: Database, calls: float = math.inf, values: Values | None = None
) -> tuple[Config, Origin]:
    """Return the logged best, or else the model's choice for so many calls, or else a default.

    Given `values`, it looks for their traits, but only if the answer may be other than the default.
    """
    worthwhile = calls > 0 and calls >= backend_for(workload.device).break_even(workload)
    if (
        values is not None
        and workload.can_use_traits
        and (worthwhile or lookups.may_be_logged(workload.pattern.size, db))
    ):
        with_traits = for_values(workload, values)
        config, origin = choose(with_traits, pin, db, calls)
        return default_config(workload) if config == default_config(with_traits) else config, origin
    if winner := lookups.logged_winner(workload, pin, db):
        with contextlib.suppress(InputError):  # anyone may have written it, for a format that cannot serve
            require_memory(config := with_defaults(winner, workload), workload)
            return config, "measured"
    if worthwhile and (prediction := lookups.predicted(workload, pin, db, calls)):
        return prediction, "predicted"
    return usual_config(workload, pin), "default"


def for_values(workload: Workload, values: Values) -> Workload:
    """Return the workload with the traits of these values, unless they are being trained or on a GPU."""
    if not workload.can_use_traits or values.tensor is not None or values.target != "cpu":
        return workload
    return workload.with_traits_of(None if values.is_absent else values.on_host(workload.pattern.nnz))


def checked_calls(expected_calls: object) -> float:
    if isinstance(expected_calls, int | float | np.integer | np.floating) and expected_calls >= 0:
        return math.inf if expected_calls > _AS_GOOD_AS_INFINITE else float(expected_calls)
    raise InputError(f"expected_calls must be a number of at least 0, got {expected_calls!r}")


def from_config(workload: Workload, pin: Pin, config: Mapping[str, Any] | str) -> Config:
    """Return the user's own config, with defaults for the knobs that it leaves out."""
    if config == "default":
        return default_config(workload)
    if not isinstance(config, Mapping):
        raise InputError(f"config must be a Config or 'default', got {config!r}")
    choices = checked({"format": pin.formats[0], **pin.knobs, **config})
    if not pin.admits(choices):
        raise InputError(
            f"{choices} disagrees with the pinned format {pin.name!r} {dict(pin.knobs) or ''}".strip()
        )
    moves_entries = workload.op.formula.moves_entries  # which are held as CSR, whatever the format
    return with_defaults(choices.replace(format="csr") if moves_entries else choices, workload)
