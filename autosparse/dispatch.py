"""From a workload to a config, without measuring."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import Any

from autosparse.errors import InputError, LogError
from autosparse.knobs import Config
from autosparse.ops.structural import Structural
from autosparse.records.location import Database, exists, locate, version
from autosparse.runtime.kernel import Origin
from autosparse.schedule.defaults import default_config, sensible_configs, with_defaults
from autosparse.schedule.knobs import checked
from autosparse.schedule.pin import Pin
from autosparse.workload import Workload


def choose(workload: Workload, pin: Pin, db: Database) -> tuple[Config, Origin]:
    """The logged best, or else a default. A log that cannot be read only costs speed."""
    if logged := _logged_best(workload, pin, db):
        return with_defaults(logged, workload), "measured"
    if pin.admits(default := default_config(workload)):
        return default, "default"
    return sensible_configs(workload, pin)[0], "default"


def from_config(workload: Workload, pin: Pin, config: Mapping[str, Any] | str) -> Config:
    """The user's own config, with defaults for the knobs that it leaves out."""
    if config == "default":
        return default_config(workload)
    if not isinstance(config, Mapping):
        raise InputError(f"config must be a Config or 'default', got {config!r}")
    choices = checked({"format": pin.formats[0], **pin.knobs, **config})
    if not pin.admits(choices):
        raise InputError(
            f"{choices} disagrees with the pinned format {pin.name!r} {dict(pin.knobs) or ''}".strip()
        )
    moves_entries = isinstance(workload.op.formula, Structural)  # which are held as CSR, whatever the format
    return with_defaults(choices.replace(format="csr") if moves_entries else choices, workload)


def _logged_best(workload: Workload, pin: Pin, db: Database) -> Config | None:
    try:
        if not exists(place := locate(db)):  # spares importing SQLAlchemy
            return None
        size = (*workload.pattern.shape, workload.pattern.nnz)
        if (seen := version(place)) and size not in _sizes_in(seen):
            return None  # so a stream of new graphs runs no query
        from autosparse.records.queries import best_record

        record = best_record(db, workload, pin)
    except LogError as error:
        warnings.warn(f"autosparse is using its default kernel: {error}", stacklevel=1)
        return None
    return record.config if record else None


@functools.lru_cache(maxsize=4)
def _sizes_in(version: tuple[Any, ...]) -> frozenset[tuple[int, ...]]:
    from autosparse.records.queries import matrix_sizes

    return matrix_sizes(version[0])
