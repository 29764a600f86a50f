"""Schedules for a GPU, where a group of lanes in a warp works on a row, or on a piece of one."""

from autosparse.backends.cuda.defaults import changes, format_knobs, usual
from autosparse.backends.cuda.knobs import KNOBS, formats_for
from autosparse.backends.cuda.partial_config import CudaPartialConfig

__all__ = ["KNOBS", "Draft", "changes", "format_knobs", "formats_for", "usual"]
