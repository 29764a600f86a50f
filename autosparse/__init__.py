"""An autotuner for sparse operators."""

# ruff: noqa: F401 (`__all__` is made from the table below)

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError("autosparse does not run on Windows: use Linux, for example through WSL 2")

from autosparse.hardware.threads import register_with_threadpoolctl

if TYPE_CHECKING:
    from autosparse.api.functions import *  # noqa: F403
    from autosparse.api.kernel import Kernel
    from autosparse.api.queries import query, source, trials
    from autosparse.api.tensor import SparseTensor
    from autosparse.api.tuning import best, compile, load, tune
    from autosparse.errors import (
        AutosparseError,
        CompileError,
        DeviceError,
        InputError,
        InputTypeError,
        LogError,
        TuningError,
    )
    from autosparse.formats import declare_format
    from autosparse.knobs import Config
    from autosparse.matrix.features import Features
    from autosparse.ops.formulas import PerEntry, Reduction, Softmax
    from autosparse.ops.terms import VALUE, at_column, at_entry, at_row
    from autosparse.records.record import Record, Trial
    from autosparse.runtime.exported import load_kernel
    from autosparse.scipy.arrays import csc_array, csr_array
    from autosparse.scipy.linear_operator import aslinearoperator

# Names load at first use, so that the command line starts quickly and the lower layers stand alone.
_MODULES = {
    "api.tuning": "best compile load tune",
    "errors": "AutosparseError CompileError DeviceError InputError InputTypeError LogError TuningError",
    "matrix.features": "Features",
    "formats": "declare_format",
    "api.functions": "add attention fill_empty_rows gsddmm gspmm linear operator reshape sddmm segment_mean "
    "segment_sqrt_n segment_sum softmax solve_triangular spgemm spmm spmv transpose",
    "knobs": "Config",
    "ops.formulas": "PerEntry Reduction Softmax",
    "ops.terms": "VALUE at_column at_entry at_row",
    "api.queries": "query source trials",
    "records.record": "Record Trial",
    "runtime.exported": "load_kernel",
    "api.kernel": "Kernel",
    "scipy.arrays": "csc_array csr_array",
    "scipy.linear_operator": "aslinearoperator",
    "api.tensor": "SparseTensor",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

__all__ = list(_HOMES)


register_with_threadpoolctl()


def __getattr__(name: str) -> Any:
    if name in ("torch", "relax", "linalg"):
        return import_module(f"autosparse.{name}")
    if name not in _HOMES:
        return _operator_function(name)
    value = globals()[name] = getattr(import_module(f"autosparse.{_HOMES[name]}"), name)
    return value


def _operator_function(name: str) -> Any:
    """An operator in `ops/` needs no function of its own."""
    is_file = name.isidentifier() and Path(__file__).with_name("ops").joinpath(f"{name}.py").exists()
    definition = import_module("autosparse.ops").OPERATORS.get(name) if is_file else None
    if definition is None:
        raise AttributeError(f"module 'autosparse' has no attribute {name!r}")
    return import_module("autosparse.api.functions").function_of(definition)


def __dir__() -> list[str]:
    operators = import_module("autosparse.ops").OPERATORS
    return sorted({*__all__, *(name for name in operators if operators[name].is_built_in)})
