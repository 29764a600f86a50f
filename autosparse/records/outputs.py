"""Writing a command's output file without destroying a log or one of the command's own inputs."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from autosparse.errors import InputError
from autosparse.records.location import Database, log_files
from autosparse.runtime.files import replacing

_SQLITE_HEADER = b"SQLite format 3\0"
_SIDE_FILES = ("-journal", "-wal", "-shm")  # SQLite keeps these beside a database


@contextmanager
def output_file(path: Path, db: Database, mode: str = "w", inputs: Iterable[Path] = ()) -> Iterator[IO[Any]]:
    """Open `path` for writing, once `check_output` allows it. A file is replaced whole or not at all."""
    check_output(path, db, inputs)
    encoding = None if "b" in mode else "utf-8"
    try:
        if _is_stream(path):
            with path.open(mode.replace("w", "a"), encoding=encoding) as file:
                yield file
            return
        with replacing(_resolved(path)) as new, new.open(mode, encoding=encoding) as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def check_output(path: Path, db: Database, inputs: Iterable[Path] = ()) -> None:
    """Raise `InputError` if `path` is, under any name, a log, a part of a database or one of `inputs`."""
    try:
        for log in map(_resolved, log_files(db)):
            if _same_file(path, log):
                raise InputError(f"{path} is the log: write to another file")
            if any(_same_file(path, Path(f"{log}{ending}")) for ending in _SIDE_FILES):
                raise InputError(f"{path} is a part of the log {log}: write to another file")
        name = str(_resolved(path))
        if any(_is_database(Path(name.removesuffix(ending))) for ending in ("", *_SIDE_FILES)):
            raise InputError(f"{path} is a database, or a part of one: write to another file")
        if any(_same_file(path, source) for source in inputs):
            raise InputError(f"{path} is an input of this command: write to another file")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises RuntimeError for a loop of links


def _same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:  # a file that is yet to be made has only its name
        return _resolved(one) == _resolved(other)


def _is_database(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device or an open descriptor, none of which can be replaced."""
    return path.parent in (Path("/dev"), Path("/dev/fd")) or (path.exists() and not path.is_file())
