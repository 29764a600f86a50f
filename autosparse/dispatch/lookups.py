"""Asking the log and the cost model, in the helper process, and remembering their answers.

An answer is kept in the kernel cache, under a digest of the files that it came from.
"""

from __future__ import annotations

import functools
import hashlib
import json
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from autosparse.backends.codegen.cache import cached
from autosparse.errors import LogError
from autosparse.formats import FORMATS, declarations, repeat_declarations
from autosparse.knobs import Config
from autosparse.matrix.pattern import MatrixSize
from autosparse.measure.journal import serving_ids, workload_id
from autosparse.model import files
from autosparse.records.location import Database, exists, locate, version
from autosparse.runtime import service
from autosparse.schedule.pin import Pin
from autosparse.schedule.workload import Workload

if TYPE_CHECKING:
    from autosparse.model.prediction import Predictor

Value = TypeVar("Value")
Place = Path | str

_RETRY_SECONDS = 60

_retry_at: dict[Place, float] = {}  # for each log that has failed


def logged_winner(workload: Workload, pin: Pin, db: Database) -> Config | None:
    def read(place: Place) -> Config | None:
        key = workload.pattern.fingerprint, workload.device.name, pin.name, tuple(pin.knobs.items())
        winners = _ask_log(place, _winners, *key, tuple(declarations()))
        return next((Config(winners[id]) for id in serving_ids(workload) if id in winners), None)

    is_known = may_be_logged(workload.pattern.size, db)  # so that new graphs run no query
    return _from_log(db, read) if is_known else None


def may_be_logged(size: MatrixSize, db: Database) -> bool:
    """Return whether the log has any matrix of this size."""
    return list(size) in (_from_log(db, lambda place: _ask_log(place, _sizes)) or ())


def predicted(workload: Workload, pin: Pin, db: Database, calls: float) -> Config | None:
    """Return the model's choice for so many calls, or None where it has nothing to go by."""
    if not _is_predictable(workload):
        return None
    model = files.own_file().absolute()

    def predict(place: Place | None) -> list[Any]:
        versions = [version(source) if source and exists(source) else () for source in (place, model)]
        ask = functools.partial(service.run, _predict, workload, pin, place, model, calls, declarations())
        try:
            if None in versions or isinstance(place, str):  # a server's state is not known
                return [ask()]
            digests = [
                seen and _digest(path, seen) for path, seen in zip((place, model), versions, strict=True)
            ]
            return [_remembered(f"prediction {workload_id(workload)} {pin} {calls} {digests}", ask)]
        except ImportError:  # a deployment without XGBoost
            return [None]

    (choice,) = _from_log(db, predict) or predict(None)
    return choice and Config(choice)


def predictor_for(workload: Workload, pin: Pin, db: Database) -> Predictor | None:
    """Return the cost model, in this process, with what the log holds of similar matrices."""
    if not _is_predictable(workload):
        return None
    return _predictor(workload, pin, files.own_file(), _from_log(db, lambda place: _related(place, workload)))


def _is_predictable(workload: Workload) -> bool:
    return bool(workload.pattern.nnz) and all(workload.signature.result_features)


def _from_log(db: Database, read: Callable[[Place], Value]) -> Value | None:
    """Return `read(place)`, or None. A log that fails brings one warning, and is skipped for a while."""
    place = locate(db)
    if not exists(place) or time.monotonic() < _retry_at.get(place, 0):
        return None
    try:
        return read(place)
    except (LogError, ImportError) as error:
        if place not in _retry_at:
            warnings.warn(f"autosparse is going on without its log: {error}", stacklevel=1)
        _retry_at[place] = time.monotonic() + _RETRY_SECONDS
        return None


def _ask_log(place: Place, query: Callable[..., Any], *args: Any) -> Any:
    if (seen := version(place)) is None:
        return query(place, *args) if _is_asked_here(place) else service.run(query, place, *args)
    return _ask_version(seen, place, query, *args)


@functools.lru_cache(maxsize=64)
def _ask_version(seen: tuple[object, ...], place: Place, query: Callable[..., Any], *args: Any) -> Any:
    if _is_asked_here(place):
        return query(place, *args)
    key = f"{query.__name__} {args} {_digest(place, seen)}"
    return _remembered(key, lambda: service.run(query, place, *args))


def _is_asked_here(place: Place) -> bool:
    """Return whether to query without the helper process: for a server, or if SQLAlchemy is loaded anyway."""
    return isinstance(place, str) or "autosparse.records.queries" in sys.modules


@functools.lru_cache(maxsize=16)
def _digest(path: Path, seen: tuple[object, ...]) -> str:
    """The helper process reads the file, since closing it here would drop SQLite's locks on it."""
    return _remembered(f"digest {path} {seen}", lambda: service.run(_read_digest, path))


def _read_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:  # whoever reads it next will report that
        return repr(error)


def _remembered(key: str, ask: Callable[[], Any]) -> Any:
    return json.loads(cached(key, lambda: json.dumps(ask()).encode()))


def _sizes(place: Place) -> list[list[int]]:
    from autosparse.records.queries import matrix_sizes

    return list(map(list, matrix_sizes(place)))


def _winners(
    place: Place, fingerprint: str, device: str, format: str, knobs: Any, formats: Any
) -> dict[str, Any]:
    """Return the best config of each workload of one matrix, by the workload's id."""
    from autosparse.records.queries import best_records
    from autosparse.records.selection import Selection

    repeat_declarations(formats)
    selection = Selection({"fingerprint": fingerprint, "device": device}, Pin(format, dict(knobs)))
    return {record.id: dict(record.config) for record in best_records(place, selection)}


def _related(place: Place, workload: Workload) -> Any:
    from autosparse.records import histories

    return histories.related(place, workload)


def _predictor(workload: Workload, pin: Pin, model: Path, related: Any) -> Predictor | None:
    from autosparse.backends.space import Space
    from autosparse.model.prediction import Predictor

    predictor = Predictor(files.current(model), workload, Space(workload, pin), related or [])
    return predictor if predictor.model.knows(predictor.case) else None


def _predict(workload: Workload, pin: Pin, log: Place | None, model: Path, calls: float, formats: Any) -> Any:
    repeat_declarations(formats)
    if not FORMATS.keys() >= set(pin.formats):  # a class of the user's own, which this process lacks
        return None
    predictor = _predictor(workload, pin, model, log and _related(log, workload))
    return predictor and dict(predictor.best(calls).config)
