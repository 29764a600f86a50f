"""Reading the log."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, get_args

from sqlalchemy import Connection, Row, func, select

from autosparse.knobs import Config
from autosparse.measure.journal import KEY, workload_id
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
_FAILED = trials.c.status.in_(
    [status for status in get_args(Status) if status != "ok"]
)  # the index can find these


def best_record(db: Database, workload: Workload, pin: Pin) -> Record | None:
    return next(iter(best_records(db, Selection({"id": workload_id(workload)}, pin))), None)


def best_records(db: Database, selection: Selection) -> list[Record]:
    with reading(db) as connection:
        rows = selection.rows(connection) if connection else []
        return [record for row in rows if connection and (record := best_of(connection, row, selection.pin))]


def all_trials(db: Database, selection: Selection) -> list[Trial]:
    with reading(db) as connection:
        rows = selection.rows(connection) if connection else []
        found = (trial for row in rows if connection for trial in trials_of(connection, row))
        return [trial for trial in found if selection.pin.admits(trial.config)]


def progress(db: Database, workload: Workload, pin: Pin, generator: int) -> tuple[int, bool]:
    """The trials that the pin admits, and whether a run-off has judged any."""
    with reading(db) as connection:
        if connection is None:
            return 0, False
        key = {"workload_id": workload_id(workload), "generator": generator}
        tried, judged = (
            sum(
                bool((c := config_of(row)) and pin.admits(c))
                for row in connection.execute(select(t).filter_by(**key))
            )
            for t in (trials, finalists)
        )
        return tried, judged > 0


def matrix_sizes(db: Database) -> frozenset[tuple[int, ...]]:
    """The rows, columns and entries of each matrix in the log."""
    query = select(*(workloads.c.features[name] for name in _SIZE))
    with reading(db) as connection:
        if connection is None:
            return frozenset()
        if connection.dialect.name == "sqlite":  # which lets any text into a JSON column
            query = query.where(func.json_valid(workloads.c.features) == 1)
        return frozenset(
            tuple(size) for size in connection.execute(query) if all(type(n) is int for n in size)
        )


def latest_device(db: Database, ending: str) -> str | None:
    """Of the devices whose names end so, the one with the newest trial."""
    query = (
        select(workloads.c.device).join(trials).where(workloads.c.device.endswith(ending, autoescape=True))
    )
    with reading(db) as connection:
        return connection.scalar(query.order_by(trials.c.created.desc()).limit(1)) if connection else None


def best_of(connection: Connection, workload: Row[Any], pin: Pin) -> Record | None:
    """The first config by merit that has not failed since."""
    failures = select(trials).filter_by(workload_id=workload.id).where(_FAILED).order_by(trials.c.created)
    failed_at = {config_of(row): row.created for row in connection.execute(failures)}
    for row in _in_order_of_merit(connection, workload.id):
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
    """SQLite keeps no zone, and PostgreSQL answers in the session's."""
    return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).isoformat()


def _fields(workload: Row[Any], config: Config) -> dict[str, Any]:
    key = {name: getattr(workload, name) for name in ("id", *KEY)}
    size = {name: workload.features[name] for name in _SIZE}
    return {"matrix": workload.name, **key, **size, "format": config.format, "config": config}


def _in_order_of_merit(connection: Connection, workload: str) -> Iterator[Row[Any]]:
    """The latest run-off from its winner down, then earlier ones, then single trials from the fastest."""
    latest_first = (finalists.c.created.desc(), finalists.c.runoff_id, finalists.c.place)
    yield from connection.execute(
        select(finalists).filter_by(workload_id=workload).order_by(*latest_first)
    ).all()
    passed = select(trials).filter_by(workload_id=workload, status="ok").order_by(trials.c.seconds)
    yield from connection.execute(passed.limit(1)).all()  # which nearly always serves
    yield from connection.execute(passed).all()
