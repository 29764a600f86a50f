"""Schedules for a GPU, where a group of lanes in a warp works on a row, or on a piece of one."""

from autosparse.schedule.cuda.defaults import changes, format_knobs, usual
from autosparse.schedule.cuda.draft import Draft
from autosparse.schedule.cuda.knobs import KNOBS, formats_for

__all__ = ["KNOBS", "Draft", "changes", "format_knobs", "formats_for", "usual"]
