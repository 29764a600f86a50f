"""Where the log is."""

import contextlib
import functools
import os
import re
import time
from pathlib import Path

from platformdirs import user_data_path

from autosparse.errors import InputError, InputTypeError

Database = str | os.PathLike[str] | None

_SETTLED_NS = 50_000_000  # several ticks of the clock that files are stamped by
_SERVER_SECONDS = 10


def locate(db: Database) -> Path | str:
    """The path of an SQLite file, or an SQLAlchemy URL."""
    if isinstance(db, str) and not db.strip():
        raise InputError("db is empty: give a path or a URL, or leave it out for the default log")
    db = (
        db
        or os.environ.get("AUTOSPARSE_DB")
        or _default_file(*map(os.environ.get, ("XDG_DATA_HOME", "HOME")))
    )
    if not isinstance(db, str | os.PathLike):
        raise InputTypeError(f"db must be a path or a URL, got {type(db).__name__}")
    place = _parsed(os.fspath(db))
    return place if isinstance(place, str) else place.absolute()


def log_files(db: Database) -> list[Path]:
    """Return the files of the log in use and of the logs that it overrides, whether or not they exist."""
    places = [locate(db), _default_file(*map(os.environ.get, ("XDG_DATA_HOME", "HOME")))]
    with contextlib.suppress(InputError):  # a bad $AUTOSPARSE_DB does not matter where `db` is given
        places.append(locate(None))
    return [place for place in places if isinstance(place, Path)]


@functools.cache
def _default_file(*environment: str | None) -> Path:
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
    """False only for a file that is not there. A server is not asked."""
    return isinstance(place, str) or os.path.exists(place)  # noqa: PTH110 (Path.exists raises without access)


def version(place: Path | str) -> tuple[object, ...] | None:
    """What changes with the log's file, or now and then for a server. None if the clock could hide that."""
    if isinstance(place, str):
        return place, time.monotonic() // _SERVER_SECONDS
    with contextlib.suppress(OSError):
        status = place.stat()
        if time.time_ns() - status.st_mtime_ns > _SETTLED_NS:
            return place, status.st_ino, status.st_size, status.st_mtime_ns
    return None
