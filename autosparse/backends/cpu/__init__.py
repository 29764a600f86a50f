"""Schedules for a CPU: register tiles, cache panels and threads."""

from autosparse.backends.cpu.defaults import changes, format_knobs, usual
from autosparse.backends.cpu.knobs import KNOBS, formats_for
from autosparse.backends.cpu.partial_config import CpuPartialConfig

__all__ = ["KNOBS", "Draft", "changes", "format_knobs", "formats_for", "usual"]
