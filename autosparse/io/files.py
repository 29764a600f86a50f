"""Matrix files of every kind, with errors that name the file."""

import csv
import io
import lzma
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePath
from typing import Any

from autosparse.errors import InputError
from autosparse.io import boeing, containers
from autosparse.io.edges import read_edges
from autosparse.io.entries import Entries
from autosparse.io.limits import require_memory
from autosparse.io.matrix_market import has_banner, read_matrix_market
from autosparse.io.options import Options
from autosparse.io.smtx import read_smtx
from autosparse.io.text import in_utf8
from autosparse.io.unpacking import COMPRESSED, content_of

_BINARY = {
    ".npz": containers.read_npz,
    ".mat": containers.read_mat,
    ".safetensors": containers.read_safetensors,
}
_TEXT = {".mtx": read_matrix_market, ".mm": read_matrix_market, ".smtx": read_smtx}
_EDGES = (".txt", ".csv", ".tsv", ".edges", ".edgelist", ".el")
_DAMAGE = (
    *(ValueError, TypeError, KeyError, AttributeError, ArithmeticError, EOFError, RuntimeError),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile, csv.Error),
)


def is_matrix_file(path: PurePath) -> bool:
    """By its name."""
    suffix = _suffix(path)
    return (
        path.suffix.lower() in _BINARY
        or suffix in (".tar", *_TEXT, *_EDGES)
        or bool(boeing.SUFFIX.fullmatch(suffix))
    )


def read_file(path: Path, options: Options) -> Entries:
    try:
        path.open("rb").close()
        if not is_matrix_file(path):
            kinds = ", ".join([*_TEXT, ".rb", ".hb", ".rua and its like", ".tar.gz", *_BINARY, *_EDGES])
            raise InputError(f"unknown kind of file; its name must end in one of {kinds}")
        if reader := _BINARY.get(suffix := _suffix(path)):
            return reader(path, options)
        return (_read_tar if suffix == ".tar" else _read_text)(suffix, content_of(path), options)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    except MemoryError:
        raise InputError(f"{path}: the matrix is too large for this machine's memory") from None
    except _DAMAGE as error:
        raise InputError(f"{path}: {error}") from None


def _suffix(path: PurePath) -> str:
    """That of its contents, if it is compressed."""
    suffix = path.suffix.lower()
    return (
        ".tar" if suffix == ".tgz" else PurePath(path.stem).suffix.lower() if suffix in COMPRESSED else suffix
    )


def _read_text(suffix: str, content: Any, options: Options) -> Entries:
    content = in_utf8(content)
    if suffix in _EDGES:
        return read_matrix_market(content) if has_banner(content) else read_edges(content, options)
    return _TEXT.get(suffix, boeing.read_boeing)(content)


def _read_tar(_: str, content: Any, options: Options) -> Entries:
    """SuiteSparse names the matrix after its folder. Beside it may be right-hand sides, and notes as text."""
    try:
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
            files = {PurePath(member.name): member for member in archive if member.isfile()}
            paths = [
                p
                for p in files
                if is_matrix_file(p) and p.suffix.lower() not in (".tar", *_BINARY, *COMPRESSED)
            ]
            paths = [path for path in paths if not path.name.startswith("._")]  # which macOS adds
            matrices = [
                path for path in paths if _suffix(path) not in _EDGES and options.key is None
            ] or paths
            usual = (str(path) for path in matrices if path.stem == path.parent.name)
            path = PurePath(options.pick(list(map(str, matrices)), *usual))
            require_memory(2 * files[path].size, str(path))
            member = archive.extractfile(files[path]).read()  # type: ignore[union-attr]
    except tarfile.TarError as error:
        raise InputError(
            f"not a tar archive, or one that is cut off at byte {len(content):,}: {error}"
        ) from None
    try:
        return _read_text(_suffix(path), member, options)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
