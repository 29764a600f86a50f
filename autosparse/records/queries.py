"""Reading the log. Anyone may have written a row, so each config is checked as it is read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from sqlalchemy import Connection, Row, func, select

from autosparse.errors import InputError
from autosparse.features import Features
from autosparse.formats import FORMATS
from autosparse.knobs import Config
from autosparse.measure.journal import workload_id
from autosparse.records.connection import reading
from autosparse.records.location import Database
from autosparse.records.record import Record
from autosparse.records.schema import finalists, trials, workloads
from autosparse.schedule.knobs import checked
from autosparse.schedule.pin import Pin
from autosparse.signature import NOMINAL_WIDTH
from autosparse.workload import Workload

_FEATURES = {field.name for field in fields(Features)}


@dataclass(frozen=True)
class History:
    """A workload's trials: each config's time over the default's, or None if it failed."""

    features: Features
    width: int
    dtype: str
    threads: int
    ratios: dict[Config, float | None]


def best_record(db: Database, workload: Workload, pin: Pin) -> Record | None:
    return next(iter(best_records(db, pin, id=workload_id(workload))), None)


def best_records(db: Database, pin: Pin, **key: object) -> list[Record]:
    """The best of each workload whose columns have these values. None matches any."""
    query = select(workloads).filter_by(**{name: value for name, value in key.items() if value is not None})
    with reading(db) as connection:
        if connection is None:
            return []
        rows = connection.execute(query.order_by(*workloads.c["name", "op", "width", "dtype"])).all()
        return [record for row in rows if (record := _best_of(connection, row, pin))]


def matrix_sizes(db: Database) -> frozenset[tuple[int, ...]]:
    """The rows, columns and entries of each matrix in the log."""
    query = select(*(workloads.c.features[name].as_integer() for name in ("rows", "cols", "nnz")))
    with reading(db) as connection:
        return frozenset(map(tuple, connection.execute(query)) if connection else ())


def latest_device(db: Database, ending: str) -> str | None:
    """Of the devices whose names end so, the one with the newest trial."""
    query = (
        select(workloads.c.device).join(trials).where(workloads.c.device.endswith(ending, autoescape=True))
    )
    with reading(db) as connection:
        return connection.scalar(query.order_by(trials.c.created.desc()).limit(1)) if connection else None


def own_trials(db: Database, workload: Workload, generator: int) -> dict[Config, float | None]:
    with reading(db) as connection:
        return _ratios(connection, workload_id(workload), generator) if connection else {}


def related_histories(db: Database, workload: Workload, generator: int, limit: int) -> list[History]:
    """Other workloads of this operator on this device, those nearest in width first."""
    others = select(workloads).filter_by(op=workload.op.name, device=workload.device.name)
    width = func.coalesce(workloads.c.width, NOMINAL_WIDTH)
    distance = func.abs(width - (workload.signature.width or NOMINAL_WIDTH))
    query = others.where(workloads.c.id != workload_id(workload)).order_by(distance).limit(limit)
    with reading(db) as connection:
        if connection is None:
            return []
        rows = connection.execute(query).all()
        return [
            History(
                Features(**r.features),
                r.width or NOMINAL_WIDTH,
                r.dtype,
                r.threads,
                _ratios(connection, r.id, generator),
            )
            for r in rows
            if r.features.keys() == _FEATURES
            and r.features["nnz"]
            and r.width != 0  # others would teach nothing
        ]


def _ratios(connection: Connection, workload: str, generator: int) -> dict[Config, float | None]:
    query = select(trials).filter_by(workload_id=workload, generator=generator).order_by(trials.c.created)
    return {config: row.ratio for row in connection.execute(query) if (config := _config(row))}


def _best_of(connection: Connection, workload: Row[Any], pin: Pin) -> Record | None:
    """The first config by merit that has not failed since."""
    failures = select(trials).filter_by(workload_id=workload.id).where(trials.c.status != "ok")
    failed_at = {_config(row): row.created for row in connection.execute(failures.order_by(trials.c.created))}
    for row in _in_order_of_merit(connection, workload.id):
        config = _config(row)
        if config and pin.admits(config) and failed_at.get(config, row.created) <= row.created:
            key = {
                name: getattr(workload, name)
                for name in ("fingerprint", "op", "params", "width", "dtype", "device", "threads")
            }
            size = {name: workload.features[name] for name in ("rows", "cols", "nnz")}
            result = {"format": config.format, "config": config, "seconds": row.seconds}
            return Record(matrix=workload.name, baselines=workload.baselines, **key, **size, **result)
    return None


def _in_order_of_merit(connection: Connection, workload: str) -> Iterator[Row[Any]]:
    """The latest run-off from its winner down, then earlier ones, then single trials from the fastest."""
    latest_first = (finalists.c.created.desc(), finalists.c.runoff_id, finalists.c.place)
    yield from connection.execute(
        select(finalists).filter_by(workload_id=workload).order_by(*latest_first)
    ).all()
    passed = select(trials).filter_by(workload_id=workload, status="ok").where(trials.c.seconds > 0)
    yield from connection.execute(passed.order_by(trials.c.seconds)).all()


def _config(row: Row[Any]) -> Config | None:
    """None for a config that this version cannot run."""
    try:
        config = checked(row.config) if isinstance(row.config, dict) else None
    except InputError:
        return None
    return config if config and all(knob.name in config for knob in FORMATS[config.format].knobs) else None
