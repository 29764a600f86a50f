"""Rough times on a CPU, to tell whether a better format would repay its packing.

They are reckoned and not timed, so that a program takes the same kernels in every run.
"""

from autosparse.backends.cpu.defaults import work_of
from autosparse.backends.defaults import default_config
from autosparse.formats import FORMATS
from autosparse.knobs import Config
from autosparse.schedule.memory import fill_of
from autosparse.schedule.workload import Workload

_CALL, _VECTOR_STEP = 3e-6, 0.5e-9  # seconds
_CHOICE, _BUILD = 0.1, 0.15
# For each entry: to move it, to sort it into blocks or groups, to cut its row, to reorder the rows.
_MOVING, _GROUPING, _CUTTING, _REORDERING = 15e-9, 40e-9, 40e-9, 80e-9


def call_seconds(workload: Workload) -> float:
    """Of the default kernel."""
    pattern = workload.pattern
    work = work_of(workload.signature, workload.cpu, pattern.shape, pattern.nnz)
    return _CALL + _VECTOR_STEP * work / default_config(workload)["threads"]


def break_even(workload: Workload) -> int:
    """So many calls take as long as it usually does to choose, pack and build a better kernel."""
    return 1 + int((_CHOICE + _BUILD + (_MOVING + _GROUPING) * workload.pattern.nnz) / call_seconds(workload))


def setup_in_calls(config: Config, workload: Workload) -> float:
    """The time to pack and build, over that of a call of the default."""
    if config == default_config(workload):
        return 0.0
    format, order, panels = FORMATS[config.format].of(config), config.get("order"), config.get("panel_kib")
    moves = not format.is_plain or order != "natural" or panels or config.get("split") == "entries"
    per_entry = _MOVING * fill_of(config, workload) * bool(moves) + _CUTTING * bool(panels)
    per_entry += _GROUPING * any(s.values > s.indices for s in format.steps) + _REORDERING * (
        order == "neighbours"
    )
    return (_BUILD + per_entry * workload.pattern.nnz) / call_seconds(workload)
