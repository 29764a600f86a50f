"""Where models are kept: one in the package, and the user's own if they have trained one."""

from __future__ import annotations

import functools
import os
import warnings
from pathlib import Path

from platformdirs import user_data_path

from autosparse.errors import InputError
from autosparse.model.cost import CostModel

SHIPPED = Path(__file__).with_name("reference.ubj")


def own_file() -> Path:
    """Return the path at which `autosparse train` keeps the user's model."""
    return Path(os.environ.get("AUTOSPARSE_MODEL") or user_data_path("autosparse") / "model.ubj")


def current() -> CostModel:
    """Return the user's own model if there is one, and otherwise the shipped one."""
    try:
        status = (path := own_file()).stat()
    except OSError:
        return shipped()
    return _own(path, status.st_ino, status.st_mtime_ns)


@functools.cache
def shipped() -> CostModel:
    return CostModel.from_bytes(SHIPPED.read_bytes())


@functools.lru_cache(maxsize=1)
def _own(path: Path, *version: int) -> CostModel:
    """Load the user's model. `version` is only a part of the cache's key."""
    try:
        return CostModel.from_bytes(path.read_bytes())
    except (OSError, InputError) as error:
        warnings.warn(f"autosparse is using its shipped model, not {path}: {error}", stacklevel=1)
        return shipped()
