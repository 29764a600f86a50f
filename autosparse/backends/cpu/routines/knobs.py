"""The knobs of the routines. docs/operators.md says what they do."""

from autosparse.backends.cpu.routines.spgemm_schedules import fit_accumulator, fit_block_width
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
    Knob("merge_up_to", range(4097), 0, lambda config: config.chosen.get("accumulator") in ("dense", "hash")),
    Knob("compress", FLAG, False, lambda config: config.chosen.get("accumulator") == "dense"),
    Knob(
        "block_width",
        (1, 2, 4, 8, 16),
        1,
        lambda config: config.chosen.get("compress", False) and config.workload.dtype.kind == "f",
        lambda width, config: fit_block_width(width, config.workload),
    ),
    Knob("schedule", ("serial", "levels"), "serial", lambda config: config.formula.solves_rows_in_turn),
    Knob(
        "level_rows",
        range(1 << 30),
        0,
        lambda config: config.chosen.get("schedule") == "levels",
        lambda rows, config: rows if rows < config.workload.pattern.shape[0] else 0,
    ),
)
