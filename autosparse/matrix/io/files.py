"""Matrix files of every kind, with errors that name the file."""

import csv
import io
import lzma
import os
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePath
from typing import Any

from autosparse.errors import InputError
from autosparse.matrix.entries import Entries
from autosparse.matrix.io import boeing, containers, hdf5, konect, tenx
from autosparse.matrix.io.dense import read_dense
from autosparse.matrix.io.edges import read_edges
from autosparse.matrix.io.limits import require_memory
from autosparse.matrix.io.matrix_market import has_banner, read_matrix_market
from autosparse.matrix.io.options import Options
from autosparse.matrix.io.smtx import read_smtx
from autosparse.matrix.io.text import in_utf8
from autosparse.matrix.io.unpacking import COMPRESSED, content_of, read_unpacked

_BINARY = {
    ".npz": containers.read_npz,
    ".mat": containers.read_mat,
    ".safetensors": containers.read_safetensors,
    ".h5ad": hdf5.read_single_cell,
    ".h5": hdf5.read_single_cell,
}
_TEXT = {".mtx": read_matrix_market, ".mm": read_matrix_market, ".smtx": read_smtx}
_EDGES = (".txt", ".csv", ".tsv", ".edges", ".edgelist", ".el")
_KONECT = "out.NAME"  # stands for the suffix of those files, which have none
_DAMAGED_FILE_ERRORS = (
    *(ValueError, TypeError, KeyError, AttributeError, ArithmeticError, EOFError, RuntimeError),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile, csv.Error),
)


def holds_matrix(path: Path) -> bool:
    """Return whether a file in a folder is a matrix: by its name or, for out.NAME, by its declaration."""
    if path.suffix.lower() == ".h5":  # which may hold anything
        return path.stem.endswith("_bc_matrix")
    if tenx.matrix_labelled_by(path):
        return False
    if _suffix(path) != _KONECT or path.suffix.lower() in COMPRESSED:
        return _has_matrix_name(path)
    try:
        with path.open("rb") as file:
            return konect.Declaration.find(in_utf8(file.read(4096))) is not None
    except OSError:
        return False


def _has_matrix_name(path: PurePath) -> bool:
    suffix = _suffix(path)
    return path.suffix.lower() in _BINARY or suffix == _KONECT or _is_text_or_tar(suffix)


def _is_text_or_tar(suffix: str) -> bool:
    return suffix in (".tar", *_TEXT, *_EDGES) or bool(boeing.SUFFIX.fullmatch(suffix))


def read_file(path: Path, options: Options) -> Entries:
    """Read a file by the reader that its name calls for. Every failure is an `InputError` that names it."""
    if os.path.isdir(path):  # noqa: PTH112 (pathlib's raises where the name is too long)
        return _read_folder(path, options)
    try:
        path.open("rb").close()
        if matrix := tenx.matrix_labelled_by(path):
            raise InputError(f"it names the rows or columns of {matrix.name}: load that file, or its folder")
        if not _has_matrix_name(path):
            kinds = ", ".join([*_TEXT, ".rb", ".hb", ".rua and its like", ".tar.gz", *_BINARY, *_EDGES])
            raise InputError(f"unknown kind of file; its name must end in one of {kinds}, or be {_KONECT}")
        if reader := _BINARY.get(suffix := _suffix(path)):
            return reader(path, options)
        if suffix == ".tar":
            return _read_tar(content_of(path), options)
        return _read_text(suffix, content_of(path), options)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    except MemoryError:
        raise InputError(f"{path}: the matrix is too large for this machine's memory") from None
    except _DAMAGED_FILE_ERRORS as error:
        raise InputError(f"{path}: {error}") from None


def _read_folder(folder: Path, options: Options) -> Entries:
    if not (matrices := tenx.matrices_under(folder)):
        raise InputError(f"{folder}: it is a directory without a 10x Genomics matrix.mtx: name a file")
    try:
        name = options.pick(matrices)
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None
    return read_file(folder / name, options)


def _suffix(path: PurePath) -> str:
    """Return the suffix that says what a file holds: that of its contents, if it is compressed."""
    suffix = path.suffix.lower()
    if suffix == ".tgz":
        return ".tar"
    if suffix in COMPRESSED:
        suffix = PurePath(path.stem).suffix.lower()
    if path.name.lower().startswith(konect.PREFIX) and not (suffix in _BINARY or _is_text_or_tar(suffix)):
        return _KONECT
    return suffix


def _read_text(suffix: str, content: Any, options: Options) -> Entries:
    content = in_utf8(content)
    if suffix == _KONECT and not konect.Declaration.find(content):
        raise InputError("line 1: expected KONECT's declaration, such as % sym unweighted")
    if suffix not in (*_EDGES, _KONECT):
        return _TEXT.get(suffix, boeing.read_boeing)(content)
    if has_banner(content):
        return read_matrix_market(content)
    return read_dense(content, options) if options.dense else read_edges(content, options)


def _read_tar(content: Any, options: Options) -> Entries:
    """Read the matrix in a tar archive.

    SuiteSparse names the matrix after its folder. Right-hand sides and notes in text may lie beside it,
    as barcodes and features do in an archive of 10x Genomics.
    """
    try:
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
            files = {PurePath(member.name): member for member in archive if member.isfile()}
            paths = [p for p in files if _has_matrix_name(p) and _suffix(p) not in (".tar", *_BINARY)]
            paths = [path for path in paths if not path.name.startswith("._")]  # which macOS adds
            paths = [path for path in paths if path.with_suffix("") not in paths]  # packed and unpacked too
            matrices = paths
            if options.key is None:
                matrices = [path for path in paths if _suffix(path) not in _EDGES] or paths
            usual = (str(path) for path in matrices if path.stem == path.parent.name)
            path = PurePath(options.pick(list(map(str, matrices)), *usual))
            require_memory(2 * files[path].size, str(path))
            member = io.BytesIO(archive.extractfile(files[path]).read())  # type: ignore[union-attr]
    except tarfile.TarError as error:
        raise InputError(
            f"not a tar archive, or one that is cut off at byte {len(content):,}: {error}"
        ) from None
    try:
        return _read_text(_suffix(path), read_unpacked(member, path), options)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
