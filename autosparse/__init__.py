"""An autotuner for sparse operators."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from autosparse.errors import AutosparseError, InputError, InputTypeError, LogError, TuningError

if TYPE_CHECKING:
    from autosparse.api import best, compile, load, spmm, spmv, tune
    from autosparse.features import Features
    from autosparse.knobs import Config
    from autosparse.records.record import Record
    from autosparse.runtime.kernel import Kernel
    from autosparse.tensor import SparseTensor

__all__ = [
    "AutosparseError",
    "Config",
    "Features",
    "InputError",
    "InputTypeError",
    "Kernel",
    "LogError",
    "Record",
    "SparseTensor",
    "TuningError",
    "best",
    "compile",
    "load",
    "spmm",
    "spmv",
    "tune",
]

# Names load at first use, so that the command line starts quickly and the lower layers stand alone.
_HOMES = {
    "Config": "knobs",
    "Features": "features",
    "Kernel": "runtime.kernel",
    "Record": "records.record",
    "SparseTensor": "tensor",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'autosparse' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"autosparse.{_HOMES.get(name, 'api')}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
