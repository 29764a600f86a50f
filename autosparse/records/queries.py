"""Reading the log."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, get_args

from sqlalchemy import Connection, Row, Table, func, select

from autosparse.knobs import Config
from autosparse.measure.journal import KEY, serving_ids, workload_id
from autosparse.measure.result import Status
from autosparse.records.connection import reading
from autosparse.records.location import Database
from autosparse.records.record import Record, Trial
from autosparse.records.rows import config_of, is_time
from autosparse.records.schema import finalists, trials, workloads
from autosparse.records.selection import Selection
from autosparse.schedule.pin import Pin
from autosparse.schedule.workload import Workload

_SIZE = ("rows", "cols", "nnz")
# Listing the statuses lets the database use its index, as `!= "ok"` would not.
_FAILED = trials.c.status.in_([status for status in get_args(Status) if status != "ok"])


def best_record(db: Database, workload: Workload, pin: Pin) -> Record | None:
    """Return the workload's best record among those that the pin admits, if there is one."""
    found = (best_records(db, Selection({"id": id}, pin)) for id in serving_ids(workload))
    return next((records[0] for records in found if records), None)


def best_records(db: Database, selection: Selection) -> list[Record]:
    """Return the best record of each selected workload."""
    with reading(db) as connection:
        rows = selection.rows(connection) if connection else []
        return [record for row in rows if connection and (record := best_of(connection, row, selection.pin))]


def all_trials(db: Database, selection: Selection) -> list[Trial]:
    """Return every trial of the selected workloads."""
    with reading(db) as connection:
        rows = selection.rows(connection) if connection else []
        found = (trial for row in rows if connection for trial in trials_of(connection, row))
        return [trial for trial in found if selection.pin.admits(trial.config)]


def progress(db: Database, workload: Workload, pin: Pin, generator: int) -> tuple[int, bool]:
    """Return the number of logged trials that the pin admits, and whether any has been in a run-off."""
    with reading(db) as connection:
        if connection is None:
            return 0, False
        key = {"workload_id": workload_id(workload), "generator": generator}

        def count(table: Table) -> int:
            configs = map(config_of, connection.execute(select(table).filter_by(**key)))
            return sum(1 for config in configs if config and pin.admits(config))

        return count(trials), count(finalists) > 0


def matrix_sizes(db: Database) -> frozenset[tuple[int, ...]]:
    """Return the numbers of rows, columns and entries of each matrix in the log."""
    query = select(*(workloads.c.features[name] for name in _SIZE))
    with reading(db) as connection:
        if connection is None:
            return frozenset()
        if connection.dialect.name == "sqlite":  # SQLite allows any text in a JSON column
            query = query.where(func.json_valid(workloads.c.features) == 1)
        return frozenset(
            tuple(size) for size in connection.execute(query) if all(type(n) is int for n in size)
        )


def latest_device(db: Database, ending: str) -> str | None:
    """Return the name of the most recently measured device whose name has this ending."""
    query = (
        select(workloads.c.device).join(trials).where(workloads.c.device.endswith(ending, autoescape=True))
    )
    with reading(db) as connection:
        return connection.scalar(query.order_by(trials.c.created.desc()).limit(1)) if connection else None


def best_of(connection: Connection, workload: Row[Any], pin: Pin) -> Record | None:
    """Return the best-ranked config that the pin admits and that has not failed since it was measured."""
    failures = select(trials).filter_by(workload_id=workload.id).where(_FAILED).order_by(trials.c.created)
    failed_at = {config_of(row): row.created for row in connection.execute(failures)}
    for row in _ranked_rows(connection, workload.id):
        config = config_of(row)
        if (
            config
            and is_time(row.seconds)
            and pin.admits(config)
            and failed_at.get(config, row.created) <= row.created
        ):
            return Record(**_fields(workload, config), seconds=row.seconds, baselines=workload.baselines)
    return None


def trials_of(connection: Connection, workload: Row[Any]) -> Iterator[Trial]:
    """Yield a workload's trials, oldest first."""
    for row in connection.execute(
        select(trials).filter_by(workload_id=workload.id).order_by(trials.c.created)
    ):
        if config := config_of(row):
            seconds, ratio = (time if is_time(time) else None for time in (row.seconds, row.ratio))
            ending: dict[str, Any] = {
                "status": str(row.status),
                "detail": str(row.detail),
                "created": in_utc(row.created),
            }
            yield Trial(**_fields(workload, config), seconds=seconds, ratio=ratio, **ending)


def in_utc(moment: datetime) -> str:
    """Return a timestamp as ISO text in UTC. SQLite keeps no time zone, and PostgreSQL uses the session's."""
    return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).isoformat()


def _fields(workload: Row[Any], config: Config) -> dict[str, Any]:
    key = {name: getattr(workload, name) for name in ("id", *KEY)}
    size = {name: workload.features[name] for name in _SIZE}
    return {"matrix": workload.name, **key, **size, "format": config.format, "config": config}


def _ranked_rows(connection: Connection, workload: str) -> Iterator[Row[Any]]:
    """Yield the latest run-off from its winner down, then earlier ones, then trials from the fastest."""
    latest_first = (finalists.c.created.desc(), finalists.c.runoff_id, finalists.c.place)
    yield from connection.execute(
        select(finalists).filter_by(workload_id=workload).order_by(*latest_first)
    ).all()
    passed = select(trials).filter_by(workload_id=workload, status="ok").order_by(trials.c.seconds)
    yield from connection.execute(passed.limit(1)).all()  # the caller seldom needs more
    yield from connection.execute(passed).all()
