"""Matrices in HDF5 files, through h5py: AnnData's, Cell Ranger's and those of MATLAB 7.3."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from autosparse.errors import InputError
from autosparse.matrix.entries import Entries, from_compressed, from_dense, in_row_order
from autosparse.matrix.io.limits import require_memory, require_room
from autosparse.matrix.io.options import Options

_ANNOTATIONS = ("obsm/", "varm/", "obsp/", "varp/", "uns/")  # of AnnData, which are not cells by genes


def read_single_cell(path: Path, options: Options) -> Entries:
    """Read AnnData's `X`, of cells by genes, or Cell Ranger's `matrix`, of genes by cells."""
    with _open(path) as file:
        found = _find(file, lambda item: _is_dense(item) or (_is_group(item) and "indptr" in item))
        name = options.pick(found, "X", "matrix")
        if options.key is None and name.startswith(_ANNOTATIONS):
            raise InputError(f"it has no X: for its {name}, pass that as key= (or --key)")
        item = found[name]
        if not _is_group(item):
            return from_dense(_read(item))
        layout = item.attrs.get("encoding-type", item.attrs.get("h5sparse_format"))  # before AnnData 0.7
        if layout is None:
            return _compressed(item, "csc", _member(item, "shape"), "indptr", "indices")
        if (layout := _text(layout).removesuffix("_matrix")) not in ("csr", "csc"):
            raise InputError(f"{item.name} must be a csr_matrix or a csc_matrix, got {layout!r}")
        shape = item.attrs["shape" if "shape" in item.attrs else "h5sparse_shape"]
        return _compressed(item, layout, shape, "indptr", "indices")


def read_mat_73(path: Path, options: Options) -> Entries:
    """Read a variable or a struct's field. MATLAB stores a dense matrix by columns."""
    with _open(path) as file:
        found = {name.replace("/", "."): item for name, item in _find(file, _is_matlab_matrix).items()}
        sparse = [name for name, item in found.items() if _is_group(item)]
        item = found[options.pick(sparse if sparse and options.key is None else found, "Problem.A")]
        if not _is_group(item):
            return from_dense(_read(item).T)
        shape = int(item.attrs["MATLAB_sparse"]), len(_member(item, "jc")) - 1
        return _compressed(item, "csc", shape, "jc", "ir")


def _open(path: Path) -> Any:
    try:
        import h5py
    except ImportError:
        raise InputError('reading it needs h5py: pip install "autosparse[hdf5]"') from None
    return h5py.File(path, "r")


def _find(file: Any, is_matrix: Callable[[Any], bool]) -> dict[str, Any]:
    """Return the matrices by their paths. Links to other files are not followed."""
    items: dict[str, Any] = {}
    file.visititems(items.__setitem__)
    return {name: item for name, item in items.items() if is_matrix(item)}


def _is_group(item: Any) -> bool:
    return hasattr(item, "keys")


def _is_dense(item: Any) -> bool:
    return getattr(item, "ndim", 0) == 2 and (item.dtype.kind in "biufc" or _is_complex(item.dtype))


def _is_complex(dtype: np.dtype) -> bool:
    return dtype.names == ("real", "imag")


def _is_matlab_matrix(item: Any) -> bool:
    if item.name.startswith("/#") or _text(item.attrs.get("MATLAB_class", "char")) == "char":
        return False  # the contents of cells and objects, or text
    is_object = "MATLAB_object_decode" in item.attrs
    return "MATLAB_sparse" in item.attrs or (_is_dense(item) and item.size > 1 and not is_object)


def _text(attribute: Any) -> str:
    """R writes an attribute as an array of one string."""
    return str(np.ravel(attribute).astype(str)[0])


def _compressed(group: Any, layout: str, shape: Any, pointers: str, indices: str) -> Entries:
    indptr = _member(group, pointers)
    count = int(indptr[-1]) if len(indptr) else 0
    shape = require_room(tuple(np.ravel(shape)), count)
    if not count and "data" not in group:  # MATLAB leaves out empty arrays
        return from_compressed(layout, indptr, np.zeros(0, np.int32), np.zeros(0), shape)
    positions, values = (_member(group, name)[:count] for name in (indices, "data"))
    if len(values) != count or values.dtype.kind not in "biufc":
        raise InputError(
            f"{group.name}/data must hold {count:,} numbers, got {len(values):,} of {values.dtype}"
        )
    return in_row_order(from_compressed(layout, indptr, positions, values, shape))


def _member(group: Any, name: str) -> np.ndarray:
    if type(group.get(name, getlink=True)).__name__ != "HardLink":
        raise InputError(f"{group.name} lacks an array {name!r} of its own")
    return _read(group[name]).ravel()


def _read(dataset: Any) -> np.ndarray:
    if dataset.external or dataset.is_virtual:
        raise InputError(f"{dataset.name} is stored in another file, which is not read")
    require_memory(3 * dataset.nbytes, dataset.name)
    array = dataset[()]
    return array["real"] + 1j * array["imag"] if _is_complex(array.dtype) else array
