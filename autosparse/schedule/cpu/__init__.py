"""Schedules for a CPU: register tiles, cache panels and threads."""

from autosparse.schedule.cpu.defaults import changes, format_knobs, usual
from autosparse.schedule.cpu.draft import Draft
from autosparse.schedule.cpu.knobs import KNOBS, formats_for

__all__ = ["KNOBS", "Draft", "changes", "format_knobs", "formats_for", "usual"]
