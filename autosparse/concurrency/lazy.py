"""A `cached_property` without a lock, as Python has from 3.12.

That of 3.11 has one lock for all instances of a class. A background thread would stall the user's calls with
it, and a child that was forked while it was held would hang.
"""

import functools
import sys
from typing import TYPE_CHECKING, Any

__all__ = ["cached_property"]

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.attrname, self.func(instance))
