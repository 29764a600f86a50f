"""The knobs of the routines. docs/operators.md says what they do."""

from autosparse.backends.cpu.routines.spgemm import fit_accumulator, fit_block_width
from autosparse.backends.knobs import FLAG
from autosparse.knobs import Knob

KNOBS = (
    Knob(
        "accumulator",
        ("dense", "hash", "merge"),
        "dense",
        lambda config: config.formula.has_second_matrix,
        lambda accumulator, config: fit_accumulator(accumulator, config.workload),
    ),
    Knob("compress", FLAG, False, lambda config: config.chosen.get("accumulator") == "dense"),
    Knob(
        "block_width",
        (1, 2, 4, 8, 16),
        1,
        lambda config: config.chosen.get("compress", False) and config.workload.dtype.kind == "f",
        lambda width, config: fit_block_width(width, config.workload),
    ),
)
