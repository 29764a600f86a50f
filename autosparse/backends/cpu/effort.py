"""Rough times on a CPU, to tell whether a better format would repay its packing.

They are estimated and not timed, so that a program takes the same kernels in every run.
"""

from autosparse.backends.cpu.defaults import work_of
from autosparse.backends.defaults import default_config
from autosparse.formats import FORMATS
from autosparse.formats.orders import REORDERINGS
from autosparse.knobs import Config
from autosparse.schedule.memory import fill_of
from autosparse.schedule.workload import Workload

_CALL, _VECTOR_STEP = 3e-6, 0.5e-9  # seconds
_CHOICE, _BUILD = 0.1, 0.15
# For each entry: to move it, to sort it into blocks or groups, to cut its row, to reorder the rows.
_MOVING, _GROUPING, _CUTTING, _REORDERING = 8e-9, 10e-9, 10e-9, 80e-9


def call_seconds(workload: Workload) -> float:
    """Estimate the time of one call of the default kernel."""
    pattern = workload.pattern
    work = work_of(workload.signature, workload.cpu, pattern.shape, pattern.nnz)
    return _CALL + _VECTOR_STEP * work / default_config(workload)["threads"]


def break_even(workload: Workload) -> int:
    """Return how many calls take as long as it usually does to choose, pack and build a better kernel."""
    return 1 + int((_CHOICE + _BUILD + (_MOVING + _GROUPING) * workload.pattern.nnz) / call_seconds(workload))


def setup_in_calls(config: Config, workload: Workload) -> float:
    """Return the time to pack and build a config, in calls of the default."""
    if config == default_config(workload):
        return 0.0
    format, order, panels = FORMATS[config.format].of(config), config.get("order"), config.get("panel_kib")
    moves = not format.is_plain or order != "natural" or panels or config.get("split") == "entries"
    per_entry = _MOVING * fill_of(config, workload) if moves else 0.0
    if panels:
        per_entry += _CUTTING
    if any(step.values > step.indices for step in format.steps):
        per_entry += _GROUPING
    if order in REORDERINGS:
        per_entry += _REORDERING
    return (_BUILD + per_entry * workload.pattern.nnz) / call_seconds(workload)
