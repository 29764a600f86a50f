"""Writing events to the log. Writing one that it already holds changes nothing."""

from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import partial
from itertools import groupby, islice
from typing import Any

from sqlalchemy import Column, Connection, insert, select, update

from autosparse.measure.journal import Event, Journal
from autosparse.records.connection import with_retries, writing
from autosparse.records.location import Database
from autosparse.records.schema import devices, finalists, trials, workloads
from autosparse.schedule.workload import Workload

_BATCH = 500


def journal_in(db: Database, workload: Workload, generator: int) -> Journal:
    """Return a journal that commits each event at once, so a killed run loses nothing that had finished."""
    return Journal(partial(_commit, db), workload, generator)


def _commit(db: Database, event: Event) -> None:
    with_retries(lambda: store(db, [event]))


def store(db: Database, events: Iterable[Event]) -> Counter[str]:
    """Store all of the events in one transaction, and return how many of each kind were new."""
    added = Counter[str]()
    with writing(db) as connection:
        for kind, alike in groupby(events, key=lambda event: event["event"]):
            while rows := list(map(_row, islice(alike, _BATCH))):
                added[kind] += _STORE[kind](connection, rows)
    return added


def _row(event: Event) -> Event:
    row = {name: value for name, value in event.items() if name != "event"}
    if "created" in row:
        created = datetime.fromisoformat(row["created"])
        row["created"] = created.replace(tzinfo=created.tzinfo or UTC).astimezone(UTC)
    return row


def _new(connection: Connection, ids: Column[Any], rows: list[Event], name: str = "id") -> list[Event]:
    """Return the rows whose ids are not in the table yet."""
    unique = {row[name]: row for row in rows}
    known = set(connection.scalars(select(ids).where(ids.in_(unique))))
    return [row for id, row in unique.items() if id not in known]


def _add(ids: Column[Any], connection: Connection, rows: list[Event]) -> int:
    if new := _new(connection, ids, rows, ids.name):
        connection.execute(insert(ids.table), new)
    return len(new)


def _add_workloads(connection: Connection, rows: list[Event]) -> int:
    """Add new workloads, and fill in the features that an earlier release did not log for known ones."""
    features = {row["id"]: row["features"] for row in rows}
    known = select(workloads.c.id, workloads.c.features).where(workloads.c.id.in_(features))
    for id, logged in connection.execute(known).all():
        if isinstance(logged, dict) and logged.keys() < features[id].keys():
            connection.execute(update(workloads).filter_by(id=id).values(features=features[id]))
    return _add(workloads.c.id, connection, [row | {"baselines": {}} for row in rows])


def _add_trials(connection: Connection, rows: list[Event]) -> int:
    more = ({"format": row["config"]["format"], "detail": row["detail"].replace("\0", "?")} for row in rows)
    return _add(trials.c.id, connection, [row | extra for row, extra in zip(rows, more, strict=True)])


def _add_baselines(connection: Connection, rows: list[Event]) -> int:
    """Set the baselines of workloads that have none. Existing ones belong to the latest run-off, and stay."""
    for row in rows:
        if not connection.scalar(select(workloads.c.baselines).filter_by(id=row["workload_id"])):
            _set_baselines(connection, row)
    return 0


def _add_runoffs(connection: Connection, rows: list[Event]) -> int:
    for row in (new := _new(connection, finalists.c.runoff_id, rows)):
        shared = {
            "runoff_id": row["id"],
            **{name: row[name] for name in ("workload_id", "created", "generator")},
        }
        places = enumerate(row["finalists"], start=1)
        connection.execute(
            insert(finalists),
            [{**shared, **each, "place": n, "format": each["config"]["format"]} for n, each in places],
        )
        later = select(finalists.c.place).filter_by(workload_id=row["workload_id"])
        if connection.scalar(later.where(finalists.c.created > row["created"]).limit(1)) is None:
            _set_baselines(connection, row)
    return len(new)


def _set_baselines(connection: Connection, row: Event) -> None:
    connection.execute(update(workloads).filter_by(id=row["workload_id"]).values(baselines=row["baselines"]))


_STORE: dict[str, Any] = {
    "device": partial(_add, devices.c.name),
    "workload": _add_workloads,
    "baselines": _add_baselines,
    "trial": _add_trials,
    "runoff": _add_runoffs,
}
