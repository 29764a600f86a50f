"""Where models are kept: one in the package, and the user's own if they have trained one."""

from __future__ import annotations

import functools
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_data_path

from autosparse.errors import InputError

if TYPE_CHECKING:
    from autosparse.model.cost import CostModel

SHIPPED = Path(__file__).with_name("reference.ubj")


def own_file() -> Path:
    """Return the path at which `autosparse train` keeps the user's model."""
    return Path(os.environ.get("AUTOSPARSE_MODEL") or user_data_path("autosparse") / "model.ubj")


def current(own: Path | None = None) -> CostModel:
    """Return the user's own model if there is one, and otherwise the shipped one."""
    try:
        status = (path := own or own_file()).stat()
    except OSError:
        return shipped()
    return _own(path, status.st_ino, status.st_mtime_ns)


@functools.cache
def shipped() -> CostModel:
    return _load(SHIPPED)


@functools.lru_cache(maxsize=1)
def _own(path: Path, *version: int) -> CostModel:
    """Load the user's model. `version` is only a part of the cache's key."""
    try:
        return _load(path)
    except (OSError, InputError) as error:
        warnings.warn(f"autosparse is using its shipped model, not {path}: {error}", stacklevel=1)
        return shipped()


def _load(path: Path) -> CostModel:
    from autosparse.model.cost import CostModel  # XGBoost, which remembered predictions do without

    return CostModel.from_bytes(path.read_bytes())
