"""Writing to the log. An event that it already holds changes nothing."""

from datetime import datetime
from functools import partial

from sqlalchemy import Column, Connection, insert, select, update

from autosparse.measure.journal import Event, Journal
from autosparse.records.connection import writing
from autosparse.records.location import Database
from autosparse.records.schema import finalists, trials, workloads
from autosparse.workload import Workload


def journal_in(db: Database, workload: Workload, generator: int) -> Journal:
    """Each event is one transaction, so a kill loses nothing that has finished."""
    return Journal(partial(_commit, db), workload, generator)


def _commit(db: Database, event: Event) -> None:
    with writing(db) as connection:
        store(connection, event)


def store(connection: Connection, event: Event) -> bool:
    """Returns whether it was new."""
    kind, row = event["event"], {name: value for name, value in event.items() if name != "event"}
    if kind == "baselines":  # those that a workload has already go with its latest run-off
        if not connection.scalar(select(workloads.c.baselines).filter_by(id=row["workload_id"])):
            _set_baselines(connection, row)
        return False
    ids: Column[str] = {"workload": workloads.c.id, "trial": trials.c.id, "runoff": finalists.c.runoff_id}[
        kind
    ]
    if connection.scalar(select(ids).where(ids == row["id"]).limit(1)):
        return False
    if kind == "workload":
        connection.execute(insert(workloads), row | {"baselines": {}})
        return True
    row["created"] = datetime.fromisoformat(row["created"])
    if kind == "trial":
        connection.execute(insert(trials), row | {"format": row["config"]["format"]})
        return True
    shared = {"runoff_id": row["id"], **{name: row[name] for name in ("workload_id", "created", "generator")}}
    places = enumerate(row["finalists"], start=1)
    rows = [
        {**shared, **finalist, "place": n, "format": finalist["config"]["format"]} for n, finalist in places
    ]
    connection.execute(insert(finalists), rows)
    later = (
        select(finalists)
        .filter_by(workload_id=row["workload_id"])
        .where(finalists.c.created > row["created"])
    )
    if connection.execute(later.limit(1)).first() is None:
        _set_baselines(connection, row)
    return True


def _set_baselines(connection: Connection, row: Event) -> None:
    connection.execute(update(workloads).filter_by(id=row["workload_id"]).values(baselines=row["baselines"]))
