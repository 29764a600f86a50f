"""The formats, one to a file. Each says how rows are packed and walked, and a back end does the rest.

Every module here is imported, so a new file's `Format` is registered without being listed.
"""

import importlib
import pkgutil
from collections.abc import Sequence
from typing import Any

from autosparse.errors import InputError
from autosparse.formats import csr  # the default, which must be registered first
from autosparse.formats.base import FORMATS, Format
from autosparse.formats.levels import Levels, define_format

__all__ = ["FAMILIES", "FORMATS", "Format", "csr", "declarations", "declare_format", "format_named"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

FAMILIES = {"padded": ("sell", "ell"), "unpadded": ("csr", "grouped")}


def declare_format(name: str, levels: Sequence[str], axes: Sequence[int] = (0, 1)) -> None:
    """Add a format of two levels, which run over these axes: 0 for rows and 1 for columns.

    The levels are ("dense", "compressed"), ("compressed", "compressed") or ("compressed", "singleton").
    """
    if not isinstance(name, str) or not name.isidentifier():
        raise InputError(f"name must be a word, got {name!r}")
    if name in FAMILIES or not issubclass(FORMATS.get(name, Levels), Levels):
        raise InputError(f"{name!r} is the name of a built-in format")
    if not isinstance(levels, Sequence) or not isinstance(axes, Sequence):
        raise InputError(f"levels and axes must be sequences, got {levels!r} and {axes!r}")
    define_format(name, tuple(levels), tuple(axes))


def declarations() -> list[tuple[str, tuple[str, ...], tuple[int, ...]]]:
    """Return the arguments of each `declare_format` call so far, for another process to repeat."""
    return [(cls.name, cls.levels, cls.axes) for cls in FORMATS.values() if issubclass(cls, Levels)]


def repeat_declarations(declared: Sequence[Any]) -> None:
    """Declare the formats that `declarations` returned in another process."""
    for declaration in declared:
        declare_format(*declaration)


def format_named(name: object) -> type[Format]:
    if not isinstance(name, str) or name not in FORMATS:
        raise InputError(f"unknown format {name!r}: choose from {', '.join(FORMATS)}")
    return FORMATS[name]
