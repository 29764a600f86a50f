"""Matrix files, read by SciPy."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
import scipy.sparse as sp

from autosparse.errors import InputError
from autosparse.io.entries import Entries, from_dense, from_scipy
from autosparse.pattern import checked_shape

_DAMAGE = (ValueError, TypeError, KeyError, OverflowError, EOFError, NotImplementedError, zlib.error)


def read_file(path: Path) -> Entries:
    name = path.name.lower()
    try:
        with path.open("rb"):  # names the cause for a missing file, a folder or one that is not ours
            pass
        if name.endswith(".npz"):
            return _read_npz(path)
        if name.endswith((".mtx", ".mtx.gz", ".mtx.bz2", ".mm")):
            return _read_matrix_market(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    except MemoryError:
        raise InputError(f"{path}: the matrix is too large for this machine's memory") from None
    except (*_DAMAGE, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: {error}") from None
    raise InputError(f"{path}: unknown kind of file; expected Matrix Market (.mtx) or SciPy (.npz)")


def _read_npz(path: Path) -> Entries:
    if not zipfile.is_zipfile(path):
        raise InputError("not an .npz archive, or one that is cut short")
    return from_scipy(sp.load_npz(path))


def _read_matrix_market(path: Path) -> Entries:
    from scipy.io import mminfo, mmread

    rows, cols, _, _, field, _ = mminfo(path)
    checked_shape((rows, cols))
    matrix = mmread(path, spmatrix=False)
    entries = from_dense(matrix) if isinstance(matrix, np.ndarray) else from_scipy(matrix)
    return Entries(entries.pattern, None) if field == "pattern" and (entries.values == 1).all() else entries
