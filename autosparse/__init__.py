"""An autotuner for sparse operators."""

# ruff: noqa: F401 (`__all__` is made from the table below)

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError("autosparse does not run on Windows: use Linux, for example through WSL 2")

if TYPE_CHECKING:
    from autosparse.api import best, compile, load, tune
    from autosparse.errors import (
        AutosparseError,
        DeviceError,
        InputError,
        InputTypeError,
        LogError,
        TuningError,
    )
    from autosparse.features import Features
    from autosparse.formats import declare_format
    from autosparse.functions import *  # noqa: F403
    from autosparse.knobs import Config
    from autosparse.ops.formulas import PerEntry, Reduction, Softmax
    from autosparse.ops.terms import VALUE, at_column, at_entry, at_row
    from autosparse.querying import query, source, trials
    from autosparse.records.record import Record, Trial
    from autosparse.runtime.exported import load_kernel
    from autosparse.runtime.kernel import Kernel
    from autosparse.solvers import aslinearoperator
    from autosparse.tensor import SparseTensor

# Names load at first use, so that the command line starts quickly and the lower layers stand alone.
_MODULES = {
    "api": "best compile load tune",
    "errors": "AutosparseError DeviceError InputError InputTypeError LogError TuningError",
    "features": "Features",
    "formats": "declare_format",
    "functions": "add attention fill_empty_rows gsddmm gspmm linear operator reshape sddmm segment_mean "
    "segment_sqrt_n segment_sum softmax spmm spmv transpose",
    "knobs": "Config",
    "ops.formulas": "PerEntry Reduction Softmax",
    "ops.terms": "VALUE at_column at_entry at_row",
    "querying": "query source trials",
    "records.record": "Record Trial",
    "runtime.exported": "load_kernel",
    "runtime.kernel": "Kernel",
    "solvers": "aslinearoperator",
    "tensor": "SparseTensor",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("torch", "relax"):
        return import_module(f"autosparse.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'autosparse' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"autosparse.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
