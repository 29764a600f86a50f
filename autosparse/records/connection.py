"""Transactions on the log. No connection outlives one, so threads and forks share nothing."""

import functools
import json
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    NullPool,
    column,
    create_engine,
    event,
    func,
    inspect,
    make_url,
    select,
    table,
)
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError, SQLAlchemyError

from autosparse.errors import AutosparseError, InputError, LogError
from autosparse.records.location import Database, exists, locate
from autosparse.records.schema import REVISION, VERSION_TABLE

Value = TypeVar("Value")

_READ_WAIT, _WRITE_WAIT, _LONGEST_OUTAGE = 2, 20, 90  # seconds
# PostgreSQL disconnects a writer that freezes. The advisory lock's number is "autospar" in ASCII.
_LOCK_FOR_WRITING = (
    "SET LOCAL idle_in_transaction_session_timeout = '60s'; SELECT pg_advisory_xact_lock(7022647215981093234)"
)

_migration_lock = threading.Lock()  # Alembic keeps its context in a global


class LogUnavailable(LogError):
    """The server cannot be reached, or another process holds the lock. Trying again may succeed."""


@contextmanager
def reading(db: Database) -> Iterator[Connection | None]:
    """Open a read-only transaction, or yield None if there is no log yet."""
    if not exists(place := locate(db)):
        yield None
        return
    with _transaction(place, write=False) as connection:
        yield connection if _revision(connection, db) else None


@contextmanager
def writing(db: Database) -> Iterator[Connection]:
    """Open a transaction that commits when the block ends. The first one creates the log."""
    with _transaction(locate(db), write=True) as connection:
        if _revision(connection, db) != REVISION:
            _migrate(connection)
        yield connection


def require_writable(db: Database) -> None:
    """Raise `LogError` unless the log can be written."""
    with writing(db) as connection:
        connection.exec_driver_sql(f"UPDATE {VERSION_TABLE} SET version_num = version_num")


def with_retries(action: Callable[[], Value]) -> Value:
    """Run `action`, and retry it during an outage such as a server's restart.

    Use this only on a log that has been seen to work, so that a wrong address fails at once.
    """
    deadline = time.monotonic() + _LONGEST_OUTAGE
    while time.monotonic() < deadline:
        with suppress(LogUnavailable):
            return action()
        time.sleep(0.25)
    return action()


def compact(db: Database) -> None:
    """Release the free space in an SQLite file. PostgreSQL does so by itself."""
    if isinstance(place := locate(db), Path):
        with _transaction(place, write=True) as connection:
            connection.exec_driver_sql("COMMIT")
            connection.exec_driver_sql("VACUUM")


def display_name(db: Database) -> str:
    """Return the log's path or URL for messages, without a password."""
    place = locate(db)
    return str(place) if isinstance(place, Path) else _url(place).set(query={}).render_as_string()


def _url(place: str) -> URL:
    if place.partition("?")[0].count("@") > 1:  # the rest of the password would be shown as the host
        raise InputError("db has more than one @: write one in a password as %40")
    try:
        return make_url(place)
    except (ArgumentError, ValueError):
        raise InputError("db is neither a path nor a valid database URL") from None


@contextmanager
def _transaction(place: Path | str, *, write: bool) -> Iterator[Connection]:
    """Open a transaction, and turn any failure into a `LogError` that shows no password."""
    name = display_name(place)
    try:
        if write and isinstance(place, Path):
            place.parent.mkdir(parents=True, exist_ok=True)
        with _engine(place, write).begin() as connection:
            yield connection
    except AutosparseError:
        raise
    except (SQLAlchemyError, OSError, ImportError, ValueError, TypeError) as error:
        # A damaged row can raise the last two.
        cause = str(getattr(error, "orig", None) or error).partition("\n")[0]
        if "No module named 'psycopg'" in cause:
            cause += ": install autosparse[postgres]"
        for secret in _secrets(place):
            cause = cause.replace(secret, "***")
        error_type = LogUnavailable if _is_transient(error) else LogError
        raise error_type(f"cannot {'write' if write else 'read'} the log {name}: {cause}") from None


def _secrets(place: Path | str) -> list[str]:
    if isinstance(place, Path):
        return []
    url = _url(place)
    given = (value for name, values in url.normalized_query.items() if "pass" in name for value in values)
    return list(filter(None, [url.password, *given]))


def _is_transient(error: Exception) -> bool:
    if not isinstance(error, DBAPIError):
        return False
    if isinstance(error.orig, sqlite3.Error):
        return getattr(error.orig, "sqlite_errorname", "") == "SQLITE_BUSY"
    disk_is_full = getattr(error.orig, "sqlstate", None) == "53100"
    return error.connection_invalidated or (isinstance(error, OperationalError) and not disk_is_full)


@functools.lru_cache(maxsize=16)
def _engine(place: Path | str, write: bool) -> Engine:
    """Return an engine for reading or for writing.

    A writer takes the lock before it reads, so that two cannot both decide to create the same thing.
    """
    wait = _WRITE_WAIT if write else _READ_WAIT
    begin = ""  # the SQL that starts each transaction
    # No idle connection is kept, so that many serving processes do not use up a server's.
    options: dict[str, Any] = {"poolclass": NullPool, "json_deserializer": _from_json}
    options["json_serializer"] = json.JSONEncoder(separators=(",", ":")).encode
    if isinstance(place, Path):
        url: Any = "sqlite://"
        options["creator"] = functools.partial(_open_sqlite, place, write, wait)
        begin = "BEGIN IMMEDIATE" if write else "BEGIN"
    elif (url := _url(place)).get_backend_name() in ("postgres", "postgresql"):
        url = url.set(drivername=url.drivername if "+" in url.drivername else "postgresql+psycopg")
        waits = {"connect_timeout": str(5 if write else wait), "tcp_user_timeout": str(1000 * _WRITE_WAIT)}
        url = url.set(query={**waits, **url.query})
        begin = f"SET LOCAL lock_timeout = '{wait}s'; "
        begin += _LOCK_FOR_WRITING if write else "SET TRANSACTION READ ONLY"
    engine = create_engine(url, **options)
    if begin:
        event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(begin))
    return engine


def _open_sqlite(path: Path, write: bool, wait: float) -> sqlite3.Connection:
    # A reader also opens the file as "rw" if it may, so that it can roll back a killed writer's commit.
    uri = f"{path.as_uri()}?mode={'rwc' if write else 'rw'}"
    connection = sqlite3.connect(uri, uri=True, timeout=wait, isolation_level=None)
    connection.execute(f"PRAGMA query_only = {not write}")
    return connection


def _from_json(text: str | bytes) -> Any:
    """Parse a JSON column, or return None if it is damaged, so that one bad row does not hide the others."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _revision(connection: Connection, db: Database) -> str | None:
    """Return the log's schema revision, or None if the database is not a log yet."""
    if connection.dialect.name == "postgresql":  # inspecting its catalog costs a new session a millisecond
        is_log = connection.scalar(select(func.to_regclass(VERSION_TABLE)))
    else:
        is_log = inspect(connection).has_table(VERSION_TABLE)
    if not is_log:
        return None
    revision = connection.scalar(select(column("version_num")).select_from(table(VERSION_TABLE)))
    if revision is not None and revision > REVISION:
        raise LogError(f"the log {display_name(db)} is from a newer autosparse (schema {revision}): upgrade")
    return revision


def _migrate(connection: Connection) -> None:
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", "autosparse.records:migrations")
    with _migration_lock:
        command.upgrade(settings, "head")
