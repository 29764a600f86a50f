"""Checks on rows as they are read, since any program may have written to the log."""

from dataclasses import fields
from typing import Any

from sqlalchemy import Row

from autosparse.backends.configs import checked
from autosparse.errors import InputError
from autosparse.formats import FORMATS
from autosparse.knobs import Config
from autosparse.matrix.features import Features

DAMAGED_ROW_ERRORS = (TypeError, ValueError, KeyError, AttributeError, ArithmeticError)
NUMERIC_FEATURES = [each.name for each in fields(Features) if each.type in ("int", "float")]


def config_of(row: Any) -> Config | None:
    """Return a row's config, or None if this version cannot run it."""
    try:
        config = checked(row.config) if isinstance(row.config, dict) else None
    except InputError:
        return None
    return config if config and all(knob.name in config for knob in FORMATS[config.format].knobs) else None


def is_workload(row: Row[Any]) -> bool:
    """Return whether every field of a workload's row has the right type."""
    texts = row.id, row.name, row.op, row.dtype, row.device, row.fingerprint
    return (
        all(isinstance(text, str) for text in texts)
        and all(isinstance(table, dict) for table in (row.params, row.features, row.baselines))
        and all(
            _is_number(number)
            for number in (row.threads, row.width or 0, *map(row.features.get, NUMERIC_FEATURES))
        )
        and all(map(is_time, row.baselines.values()))
    )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e100


def is_time(value: object) -> bool:
    return isinstance(value, float) and 1e-100 < value < 1e100
