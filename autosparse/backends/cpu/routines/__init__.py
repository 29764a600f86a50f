"""The CPU's routines: operators with loops of their own, each a few passes over plain arrays."""

from autosparse.backends.cpu.routines.base import CpuRoutine
from autosparse.backends.cpu.routines.spgemm import Multiplier
from autosparse.backends.cpu.routines.triangular import Solver

# By the formula's kind
ROUTINES: dict[str, type[CpuRoutine]] = {"spgemm": Multiplier, "solve_triangular": Solver}
