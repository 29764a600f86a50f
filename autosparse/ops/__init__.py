"""The operators, one to a file. Each states its math once, for every format and target.

Every module here is imported, so a new file's `@operator` is registered without being listed.
"""

import importlib
import pkgutil

from autosparse.ops.registry import OPERATORS, Operator, operator_named

__all__ = ["OPERATORS", "Operator", "operator_named"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
