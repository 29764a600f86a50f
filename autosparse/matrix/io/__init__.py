"""Where matrices come from: files, generators and other libraries."""

import os
from pathlib import Path

from autosparse.errors import InputTypeError
from autosparse.matrix.entries import Entries
from autosparse.matrix.io.files import read_file
from autosparse.matrix.io.generators import PREFIX, generate
from autosparse.matrix.io.options import Options


def read(source: str | os.PathLike[str], options: Options | None = None) -> tuple[Entries, str]:
    """Return the matrix in a file or from a generator, and a short name for it."""
    if not isinstance(source, str | os.PathLike):
        raise InputTypeError(f"expected a path or a generator's name, got {type(source).__name__}")
    if isinstance(source, str) and source.startswith(PREFIX):
        return generate(source), source
    path, options = expanded(source), options or Options()
    return read_file(path, options), path.name if options.key is None else f"{path.name}:{options.key}"


def expanded(source: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises for an unknown user)
