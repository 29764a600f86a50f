"""Merging, exporting and pruning logs."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import groupby
from typing import IO, Any

from sqlalchemy import Connection, Row, Table, delete, func, select

from autosparse.errors import InputError
from autosparse.measure.journal import RESULTS_HEADER, Event
from autosparse.records.connection import compact, display_name, reading, writing
from autosparse.records.histories import known_cpus
from autosparse.records.location import Database
from autosparse.records.queries import best_of, in_utc
from autosparse.records.rows import config_of, is_time
from autosparse.records.schema import finalists, trials, workloads
from autosparse.records.selection import Selection
from autosparse.records.writer import store
from autosparse.schedule.pin import Pin


def merge(source: Database, db: Database) -> Counter[str]:
    """Add another log's events to `db`, and return how many of each kind were new.

    It copies one workload at a time, so neither log is locked for long. A rerun adds only what is missing.
    """
    added = Counter[str]()
    for events in _by_workload(source, Selection()):
        added += store(db, events)
    return added


def export(db: Database, selection: Selection, file: IO[str]) -> Counter[str]:
    """Write the selected workloads in the format of a bundle's results, and count the events written."""
    written = Counter[str]()
    print(json.dumps(RESULTS_HEADER), file=file)
    for events in _by_workload(db, selection):
        file.writelines(f"{json.dumps(event)}\n" for event in events)
        written.update(event["event"] for event in events)
    return written


def prune(
    db: Database, selection: Selection, keep: int | None, days: float | None, dry_run: bool
) -> Counter[str]:
    """Delete all but the `keep` fastest trials of each selected workload, and count what was deleted.

    If `keep` is None, the workloads are dropped whole. `days` spares those measured more recently than that.
    """
    removed = Counter[str]()
    _require_log(db)
    with (reading if dry_run else writing)(db) as connection:
        assert connection
        for workload in selection.rows(connection):
            if days is not None and _age(connection, workload.id) < timedelta(min(days, 1e6)):
                continue
            if keep is None:
                removed += _drop(connection, workload, dry_run)
            else:
                removed += _drop_slow_trials(connection, workload, keep, dry_run)
    if removed and not dry_run:
        compact(db)
    return removed


def _require_log(db: Database) -> None:
    with reading(db) as connection:
        if connection is None:
            raise InputError(f"there is no log at {display_name(db)}")


def _by_workload(db: Database, selection: Selection) -> Iterator[list[Event]]:
    _require_log(db)
    with reading(db) as connection:
        assert connection
        cpus, rows = known_cpus(connection), selection.rows(connection)
    for workload in rows:
        cpu = cpus.pop(workload.device, None)
        with reading(db) as connection:
            assert connection
            events = list(_events(connection, workload))
        yield [{"event": "device", **cpu.facts}, *events] if cpu else events


def _events(connection: Connection, workload: Row[Any]) -> Iterator[Event]:
    """Yield a workload's events. Configs are not checked, since another machine may declare their format."""
    facts = workload._asdict()
    baselines = facts.pop("baselines")
    yield {"event": "workload", **facts}
    yield {"event": "baselines", "workload_id": workload.id, "baselines": baselines}
    for row in _readable(connection, trials, workload.id, "created"):
        facts = {name: value for name, value in row._asdict().items() if name != "format"}
        yield {"event": "trial", **facts, "created": in_utc(row.created)}
    placed = _readable(connection, finalists, workload.id, "created", "runoff_id", "place")
    for (id, created, generator), rows in groupby(
        placed, key=lambda r: (r.runoff_id, r.created, r.generator)
    ):
        stamp = {"id": id, "workload_id": workload.id, "created": in_utc(created), "generator": generator}
        ranked = [{"config": row.config, "seconds": row.seconds} for row in rows]
        yield {"event": "runoff", **stamp, "finalists": ranked, "baselines": baselines}


def _readable(connection: Connection, table: Table, id: str, *order: str) -> list[Row[Any]]:
    rows = connection.execute(select(table).filter_by(workload_id=id).order_by(*order))
    return [row for row in rows if isinstance(row.config, dict) and "format" in row.config]


def _age(connection: Connection, id: str) -> timedelta:
    """Return the time since the workload was last measured."""
    latest = (
        connection.scalar(select(func.max(t.c.created)).where(t.c.workload_id == id))
        for t in (trials, finalists)
    )
    ages = (datetime.now(UTC) - datetime.fromisoformat(in_utc(moment)) for moment in latest if moment)
    return min(ages, default=timedelta.max)


def _drop(connection: Connection, workload: Row[Any], dry_run: bool) -> Counter[str]:
    removed = Counter(workload=1)
    for kind, ids in {"trial": trials.c.id, "runoff": finalists.c.runoff_id}.items():
        of_workload = ids.table.c.workload_id == workload.id
        removed[kind] = connection.scalar(select(func.count(ids.distinct())).where(of_workload)) or 0
        if not dry_run:
            connection.execute(delete(ids.table).where(of_workload))
    if not dry_run:
        connection.execute(delete(workloads).filter_by(id=workload.id))
    return removed


def _drop_slow_trials(connection: Connection, workload: Row[Any], keep: int, dry_run: bool) -> Counter[str]:
    """Delete slow trials. Run-offs, failures and each format's best stay, so no query's best changes."""
    rows = connection.execute(select(trials).filter_by(workload_id=workload.id, status="ok")).all()
    passed = sorted((row for row in rows if config_of(row) and is_time(row.ratio)), key=lambda row: row.ratio)
    records = (
        best_of(connection, workload, Pin(format)) for format in {row.config["format"] for row in passed}
    )
    best = {record.config for record in records if record}
    spare = [row.id for row in passed[keep:] if config_of(row) not in best]
    if not dry_run:
        for at in range(0, len(spare), 500):
            connection.execute(delete(trials).where(trials.c.id.in_(spare[at : at + 500])))
    return Counter(trial=len(spare))
