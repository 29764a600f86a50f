"""Where the log is."""

import os
from pathlib import Path

from platformdirs import user_data_path

from autosparse.errors import InputTypeError

Database = str | os.PathLike[str] | None


def locate(db: Database) -> Path | str:
    """The path of an SQLite file, or an SQLAlchemy URL."""
    db = db or os.environ.get("AUTOSPARSE_DB") or user_data_path("autosparse") / "results.db"
    if not isinstance(db, str | os.PathLike):
        raise InputTypeError(f"db must be a path or a URL, got {type(db).__name__}")
    if isinstance(db, str) and "://" in db:
        return Path(db.removeprefix("sqlite:///")).absolute() if db.startswith("sqlite:///") else db
    return Path(db).expanduser().absolute()


def exists(db: Database) -> bool:
    """False only for a file that is not there. A server is not asked."""
    place = locate(db)
    return isinstance(place, str) or os.path.exists(place)  # noqa: PTH110 (Path.exists raises without access)
