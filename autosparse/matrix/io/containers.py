"""Binary files that may hold several matrices. Nothing in them is unpickled."""

from __future__ import annotations

import math
import re
import struct
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from autosparse.errors import InputError
from autosparse.matrix.entries import Entries, from_compressed, from_dense, from_scipy, in_row_order
from autosparse.matrix.io.hdf5 import read_mat_73
from autosparse.matrix.io.limits import require_memory, require_room
from autosparse.matrix.io.options import Options

_MAT_HEADER, _MAT_COMPRESSED = 128, 15


def read_npz(path: Path, options: Options) -> Entries:
    """Read SciPy's archive, or a graph benchmark's with arrays such as adj_indptr or adj_matrix.indptr."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"not an .npz archive, or one that is cut off at byte {path.stat().st_size:,}")
    with zipfile.ZipFile(path) as archive:
        sizes = {member.filename.removesuffix(".npy"): member.file_size for member in archive.infolist()}
    prefixes = {m[1]: m[1] + m[2] for name in sizes if (m := re.fullmatch(r"(.+)([._])indptr", name))}
    prefix = "" if "format" in sizes else prefixes[options.pick(prefixes, "adj", "adj_matrix")]
    require_memory(2 * sum(size for name, size in sizes.items() if name.startswith(prefix)), "unpacking it")
    with np.load(path, allow_pickle=False) as arrays:
        shape = require_room(tuple(arrays[f"{prefix}shape"]), 0)
        if not prefix:
            matrix = sp.load_npz(path)
            return from_scipy(matrix) if matrix.format == "coo" else in_row_order(from_scipy(matrix))
        values = arrays[f"{prefix}data"] if f"{prefix}data" in sizes else None
        layout = str(arrays.get(f"{prefix}format", np.array("csr")).astype(str))
        if layout not in ("csr", "csc"):
            raise InputError(f"{prefix}format must be csr or csc, got {layout!r}")
        indptr, indices = arrays[f"{prefix}indptr"], arrays[f"{prefix}indices"]
        return in_row_order(from_compressed(layout, indptr, indices, values, shape))


def read_mat(path: Path, options: Options) -> Entries:
    """Read a MATLAB variable or struct field, such as SuiteSparse's Problem.A. Sparse ones are preferred."""
    from scipy.io import matlab

    try:
        if (version := matlab.matfile_version(path)[0]) == 2:
            return read_mat_73(path, options)
        if version == 1:
            _check_mat_sizes(path)
        with warnings.catch_warnings(action="error", category=matlab.MatReadWarning):
            found = _matrices("", matlab.loadmat(path, struct_as_record=False, spmatrix=False))
    except (matlab.MatReadError, matlab.MatReadWarning, IndexError) as error:
        raise InputError(f"it is damaged or cut off: {error}") from None
    sparse = [name for name, matrix in found.items() if sp.issparse(matrix)]
    matrix = found[options.pick(sparse if sparse and options.key is None else found, "Problem.A")]
    require_room(matrix.shape, 0)
    return in_row_order(from_scipy(matrix)) if sp.issparse(matrix) else from_dense(matrix)


def read_safetensors(path: Path, options: Options) -> Entries:
    """Read a weight's nonzero elements. The axes after the first are flattened, as for a convolution."""
    import ml_dtypes  # noqa: F401 (registers bfloat16 with NumPy)
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 (no dict)
            name = options.pick([name for name, shape in shapes.items() if len(shape) >= 2])
            if (dtype := file.get_slice(name).get_dtype()).startswith(("F4", "F6", "F8")):
                raise InputError(f"{name} is {dtype}, which is not read: save it with 16 bits or more")
            shape = require_room((shapes[name][0], math.prod(shapes[name][1:])), 0)
            require_memory(8 * math.prod(shape), name)
            return from_dense(file.get_tensor(name).reshape(shape))
    except SafetensorError as error:
        raise InputError(f"it is damaged, or cut off at byte {path.stat().st_size:,}: {error}") from None


def _matrices(prefix: str, variables: dict[str, Any]) -> dict[str, Any]:
    """Return the matrices among MATLAB variables and inside their structs, by dotted name."""
    found = {}
    for name, value in variables.items():
        if sp.issparse(value) or (
            getattr(value, "ndim", 0) == 2 and value.dtype.kind in "biufc" and value.size > 1
        ):
            found[prefix + name] = value
        elif getattr(value, "size", 0) == 1 and hasattr(value.item(), "_fieldnames"):
            found |= _matrices(f"{prefix}{name}.", vars(value.item()))
    return found


def _check_mat_sizes(path: Path) -> None:
    """Check that the file is whole and fits in memory, from the size that starts each variable.

    The contents of a compressed variable start with their own size.
    """
    end, total = path.stat().st_size, 0
    with path.open("rb") as file:
        tag = struct.Struct("<II" if file.read(_MAT_HEADER).endswith(b"IM") else ">II")
        while (at := file.tell()) < end:
            kind, size = tag.unpack(file.read(tag.size).ljust(tag.size, b"\xff"))
            if at + tag.size + size > end:
                raise InputError(f"it is cut off in the variable that starts at byte {at:,}")
            packed = kind == _MAT_COMPRESSED
            inner = zlib.decompressobj().decompress(file.read(min(size, 1024)), tag.size) if packed else b""
            total += tag.unpack(inner)[1] if len(inner) == tag.size else size
            file.seek(at + tag.size + size)
    require_memory(3 * total, "unpacking it")
