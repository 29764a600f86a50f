"""Where matrices come from: files, generators and other libraries."""

import os
from pathlib import Path

from autosparse.errors import InputTypeError
from autosparse.io.entries import Entries
from autosparse.io.files import check_readable, read_file
from autosparse.io.generators import PREFIX, generate


def read(source: str | os.PathLike[str]) -> tuple[Entries, str]:
    """The matrix in a file or from a generator, and a short name for it."""
    if not isinstance(source, str | os.PathLike):
        raise InputTypeError(f"expected a path or a generator's name, got {type(source).__name__}")
    if isinstance(source, str) and source.startswith(PREFIX):
        return generate(source), source
    path = _path(source)
    return read_file(path), path.name


def require_readable(source: str) -> None:
    """Catch a mistyped path without reading the file."""
    if not source.startswith(PREFIX):
        check_readable(_path(source))


def _path(source: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises for an unknown user)
