"""Matrix files of every kind, with errors that name the file."""

import zipfile
import zlib
from pathlib import Path

import scipy.sparse as sp

from autosparse.errors import InputError
from autosparse.io.entries import Entries, from_scipy
from autosparse.io.matrix_market import read_matrix_market

_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, EOFError, NotImplementedError)


def check_readable(path: Path) -> None:
    try:
        path.open("rb").close()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_file(path: Path) -> Entries:
    check_readable(path)
    name = path.name.lower()
    try:
        if name.endswith(".npz"):
            return _read_npz(path)
        if name.endswith((".mtx", ".mtx.gz", ".mtx.bz2", ".mm")):
            return read_matrix_market(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    except MemoryError:
        raise InputError(f"{path}: the matrix is too large for this machine's memory") from None
    except (*_DAMAGE, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: {error}") from None
    raise InputError(f"{path}: unknown kind of file; expected Matrix Market (.mtx) or SciPy (.npz)")


def _read_npz(path: Path) -> Entries:
    if not zipfile.is_zipfile(path):
        raise InputError("not an .npz archive, or one that is cut short")
    return from_scipy(sp.load_npz(path))
