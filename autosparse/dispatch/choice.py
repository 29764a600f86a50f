"""From a workload to a config, without measuring."""

from __future__ import annotations

import contextlib
import functools
import math
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from autosparse.backends import backend_for
from autosparse.backends.codegen import GENERATOR_VERSION
from autosparse.backends.configs import checked
from autosparse.backends.defaults import default_config, usual_config, with_defaults
from autosparse.backends.space import Space
from autosparse.errors import InputError, LogError
from autosparse.knobs import Config
from autosparse.records.cases import History
from autosparse.records.location import Database, exists, locate, version
from autosparse.schedule.memory import require_memory
from autosparse.schedule.pin import Pin
from autosparse.schedule.workload import Workload

if TYPE_CHECKING:
    from autosparse.model.prediction import Predictor


Value = TypeVar("Value")
Origin = Literal["measured", "predicted", "default"]

_RETRY_SECONDS = 60
_COUNTLESS = 1e30  # calls

_retry_at: dict[Path | str, float] = {}  # for each log that has failed


def choose(workload: Workload, pin: Pin, db: Database, calls: float = math.inf) -> tuple[Config, Origin]:
    """The logged best, or else the model's choice for so many calls, or else a default."""
    if logged := _from_log(db, lambda place: _logged_best(workload, pin, place, hurried=calls < math.inf)):
        return logged, "measured"
    worthwhile = calls >= backend_for(workload.device).break_even(workload)
    if worthwhile and (predictor := predictor_for(workload, pin, db)):
        return predictor.best(calls).config, "predicted"
    return usual_config(workload, pin), "default"


def predictor_for(workload: Workload, pin: Pin, db: Database) -> Predictor | None:
    """With what the log holds of similar matrices. None where the model has nothing to go by."""
    if not workload.pattern.nnz or not all(workload.signature.result_features):
        return None
    from autosparse.model import files
    from autosparse.model.prediction import Predictor

    related = _from_log(db, lambda place: _related(workload, place)) or []
    predictor = Predictor(files.current(), workload, Space(workload, pin), related)
    return predictor if predictor.model.knows(predictor.case) else None


def checked_calls(expected_calls: object) -> float:
    if isinstance(expected_calls, int | float | np.integer | np.floating) and expected_calls >= 0:
        return math.inf if expected_calls > _COUNTLESS else float(expected_calls)
    raise InputError(f"expected_calls must be a number of at least 0, got {expected_calls!r}")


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
    moves_entries = workload.op.formula.moves_entries  # which are held as CSR, whatever the format
    return with_defaults(choices.replace(format="csr") if moves_entries else choices, workload)


def _from_log(db: Database, read: Callable[[Path | str], Value]) -> Value | None:
    """A log that cannot be read only costs speed: it is named once, and left alone for a while."""
    place = locate(db)
    if not exists(place) or time.monotonic() < _retry_at.get(place, 0):  # which spares importing SQLAlchemy
        return None
    try:
        return read(place)
    except LogError as error:
        is_news, _retry_at[place] = place not in _retry_at, time.monotonic() + _RETRY_SECONDS
        if is_news:
            warnings.warn(f"autosparse is going on without its log: {error}", stacklevel=1)
        return None


def _logged_best(workload: Workload, pin: Pin, place: Path | str, *, hurried: bool) -> Config | None:
    size = (*workload.pattern.shape, workload.pattern.nnz)
    if hurried and (seen := version(place)) and size not in _sizes_in(seen):
        return None  # so a stream of new graphs runs no query
    from autosparse.records.queries import best_record

    if record := best_record(place, workload, pin):
        with contextlib.suppress(InputError):  # anyone may have written it, for a format that cannot serve
            require_memory(config := with_defaults(record.config, workload), workload)
            return config
    return None


def _related(workload: Workload, place: Path | str) -> list[History]:
    from autosparse.records import histories

    return histories.related(place, workload, GENERATOR_VERSION)


@functools.lru_cache(maxsize=4)
def _sizes_in(version: tuple[Any, ...]) -> frozenset[tuple[int, ...]]:
    from autosparse.records.queries import matrix_sizes

    return matrix_sizes(version[0])
