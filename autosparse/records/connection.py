"""Transactions on the log. No connection outlives one, so threads and forks share nothing."""

import functools
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from json import JSONDecodeError
from pathlib import Path

from sqlalchemy import (
    Connection,
    Engine,
    NullPool,
    column,
    create_engine,
    event,
    inspect,
    make_url,
    select,
    table,
)
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from autosparse.errors import InputError, LogError
from autosparse.records.location import Database, exists, locate
from autosparse.records.schema import REVISION, VERSION_TABLE

_migrating = threading.Lock()  # Alembic keeps its context in a global


@contextmanager
def reading(db: Database) -> Iterator[Connection | None]:
    """A read-only transaction, or None where there is no log yet."""
    if not exists(place := locate(db)):
        yield None
        return
    with _transaction(place, write=False) as connection:
        yield connection if _revision(connection, db) else None


@contextmanager
def writing(db: Database) -> Iterator[Connection]:
    """A transaction that commits as it ends. The first one creates the log."""
    with _transaction(locate(db), write=True) as connection:
        if _revision(connection, db) != REVISION:
            _migrate(connection)
        yield connection


def display_name(db: Database) -> str:
    """The log's place, without a password."""
    place = locate(db)
    try:
        return str(place) if isinstance(place, Path) else make_url(place).set(query={}).render_as_string()
    except (ArgumentError, ValueError):
        raise InputError("db is neither a path nor a valid database URL") from None


@contextmanager
def _transaction(place: Path | str, *, write: bool) -> Iterator[Connection]:
    name = display_name(place)
    try:
        if write and isinstance(place, Path):
            place.parent.mkdir(parents=True, exist_ok=True)
        with _engine(place, write).begin() as connection:
            yield connection
    except (SQLAlchemyError, OSError, ImportError, JSONDecodeError) as error:
        cause = str(getattr(error, "orig", None) or error).partition("\n")[0]
        raise LogError(f"cannot {'write' if write else 'read'} the log {name}: {cause}") from None


@functools.lru_cache(maxsize=16)
def _engine(place: Path | str, write: bool) -> Engine:
    if isinstance(place, str):
        return create_engine(place, poolclass=NullPool)

    def connect() -> sqlite3.Connection:
        # A reader opens the file as "rw" where it may: only so can it undo a killed writer's half commit.
        uri = f"{place.as_uri()}?mode={'rwc' if write else 'rw'}"
        connection = sqlite3.connect(uri, uri=True, timeout=60 if write else 2, isolation_level=None)
        connection.execute(f"PRAGMA query_only = {not write}")
        return connection

    engine = create_engine("sqlite://", creator=connect, poolclass=NullPool)
    # A writer takes the lock before it reads, so that two cannot both decide to create the same thing.
    event.listen(engine, "begin", lambda c: c.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN"))
    return engine


def _revision(connection: Connection, db: Database) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    revision = connection.scalar(select(column("version_num")).select_from(table(VERSION_TABLE)))
    if revision is not None and revision > REVISION:
        raise LogError(f"the log {display_name(db)} is from a newer autosparse (schema {revision}): upgrade")
    return revision


def _migrate(connection: Connection) -> None:
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", "autosparse.records:migrations")
    with _migrating:
        command.upgrade(settings, "head")
