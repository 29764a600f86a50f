"""Finding the log from a `db` argument and the environment."""

import contextlib
import functools
import os
import re
import time
from pathlib import Path

from platformdirs import user_data_path

from autosparse.errors import InputError, InputTypeError

Database = str | os.PathLike[str] | None

_SETTLED_NS = 50_000_000  # several ticks of the clock that sets modification times
_SERVER_SECONDS = 10  # for which a log on a server is taken to be unchanged


def locate(db: Database) -> Path | str:
    """Return the path of an SQLite file, or an SQLAlchemy URL."""
    if isinstance(db, str) and not db.strip():
        raise InputError("db is empty: give a path or a URL, or leave it out for the default log")
    if not db and (variable := os.environ.get("AUTOSPARSE_DB")):
        return _as_first_met(variable)
    db = db or _default_file()
    if not isinstance(db, str | os.PathLike):
        raise InputTypeError(f"db must be a path or a URL, got {type(db).__name__}")
    return _resolved(os.fspath(db))


def log_files(db: Database) -> list[Path]:
    """Return the files of the log in use and of the logs that it overrides, whether or not they exist."""
    places = [locate(db), _default_file()]
    with contextlib.suppress(InputError):  # a bad $AUTOSPARSE_DB does not matter where `db` is given
        places.append(locate(None))
    return [place for place in places if isinstance(place, Path)]


@functools.cache
def _as_first_met(variable: str) -> Path | str:
    """Return the log that the variable names. A relative path stays the same file after `os.chdir`."""
    return _resolved(variable)


def _resolved(path_or_url: str) -> Path | str:
    place = _parsed(path_or_url)
    return place if isinstance(place, str) else place.absolute()


def _default_file() -> Path:
    return _cached_default_file(os.environ.get("XDG_DATA_HOME"), os.environ.get("HOME"))


@functools.cache
def _cached_default_file(*environment: str | None) -> Path:
    """Return the default log's path. The arguments are only the key of the cache."""
    return user_data_path("autosparse") / "results.db"


@functools.lru_cache(maxsize=16)
def _parsed(place: str) -> Path | str:
    if place in ("sqlite://", "sqlite:///:memory:", ":memory:"):
        raise InputError("db cannot be in memory, since the log is opened anew for each use: give a file")
    if "://" in place and not place.startswith("sqlite:///"):
        return place
    if re.search(r"^postgres[\w+]*:|\bpassword *=", place):  # as a file's name, it would show the password
        raise InputError("db must be a path, or a URL such as postgresql://user:password@host/database")
    return Path(os.path.expanduser(place.removeprefix("sqlite:///")))  # noqa: PTH111 (pathlib's can raise)


def exists(place: Path | str) -> bool:
    """Return False only for a file that is missing. A server is assumed to exist, and is not contacted."""
    return isinstance(place, str) or os.path.exists(place)  # noqa: PTH110 (Path.exists raises without access)


def version(place: Path | str) -> tuple[object, ...] | None:
    """Return a cache key that changes when the log's file does, or every few seconds for a server.

    Return None if the file is missing, or so new that another write could leave its timestamp the same.
    """
    if isinstance(place, str):
        return place, time.monotonic() // _SERVER_SECONDS
    with contextlib.suppress(OSError):
        status = place.stat()
        if time.time_ns() - status.st_mtime_ns > _SETTLED_NS:
            return status.st_size, status.st_mtime_ns
    return None
