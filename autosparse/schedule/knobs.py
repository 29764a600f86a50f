"""The CPU schedule's knobs, and how any choice of values becomes a config that can run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from autosparse.errors import InputError
from autosparse.formats import FORMATS, Format, format_named
from autosparse.knobs import Config, Knob, Value
from autosparse.workload import MAX_THREADS, Workload

_MAX_PACKED_BYTES = 4 << 20  # of each thread's copy of the dense operand
_MAX_PANELS = 4096


@dataclass
class Draft:
    """A config in the making, and what follows from the knobs that it has so far."""

    workload: Workload
    chosen: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def format(self) -> Format:
        return FORMATS[self.chosen["format"]].of(self.chosen).within(self.workload.pattern.shape[1])

    @property
    def vector_operand(self) -> bool:
        """Whether vectors run over entries, there being no features to run over."""
        return self.workload.width <= 1

    @property
    def lanes(self) -> int:
        return max(1, self.chosen["vector_bits"] // 8 // self.workload.dtype.itemsize)

    @property
    def band(self) -> int:
        """The features that one task works on."""
        return self.chosen["tile"] if self.chosen.get("tile_tasks") else max(self.workload.width, 1)

    @property
    def bands(self) -> int:
        return max(1, -(-self.workload.width // self.band))

    @property
    def panel(self) -> int:
        """The columns in a panel, or 0 for no panels."""
        return self.panel_for(self.chosen.get("panel_kib", 0))

    def panel_for(self, kib: int) -> int:
        columns = self.workload.pattern.shape[1]
        most = max(kib * 1024 // (self.band * self.workload.dtype.itemsize), 32)
        panels = min(-(-columns // most), _MAX_PANELS)
        return -(-columns // panels) if kib and panels > 1 else 0

    @property
    def panel_columns(self) -> int:
        return self.panel or self.workload.pattern.shape[1]

    @property
    def panel_bytes(self) -> int:
        """What a task reads of the dense operand while it stays in one panel."""
        return self.panel_columns * self.band * self.workload.dtype.itemsize


def _vector_bits(bits: int, d: Draft) -> int:
    if d.vector_operand:
        return min(bits, d.workload.device.vector_bits)
    row_bits = 1 << (8 * d.workload.dtype.itemsize * d.workload.width - 1).bit_length()
    return max(128, min(bits, d.workload.device.vector_bits, row_bits))


def _tile(tile: int, d: Draft) -> int:
    vectors = min(-(-tile // d.lanes), max(1, d.workload.device.registers // d.format.height))
    return min(vectors * d.lanes, d.workload.width)


def _unroll(unroll: int, d: Draft) -> int:
    """Unrolled code is kept to about 32 vector instructions, past which it only compiles slowly."""
    values = sum(step.values for step in d.format.steps)
    most = 32 // values if d.vector_operand else 32 // (values * -(-d.chosen["tile"] // d.lanes))
    return min(unroll, 1 << max(most, 1).bit_length() - 1)


def _order(order: str, d: Draft) -> str:
    return order if order in d.format.orders else d.format.orders[0]


def _split(split: str, d: Draft) -> str:
    # The pieces of a cut row would not line up with the rows of a block, or resume in a panel.
    return "work" if split == "entries" and (d.panel or "length" not in d.format.orders) else split


def _has_features(d: Draft) -> bool:
    return not d.vector_operand


def _can_stream(d: Draft) -> bool:
    sizes = (d.workload.width, d.chosen.get("tile", 1))
    return all(n * d.workload.dtype.itemsize % 64 == 0 for n in sizes) and not d.panel


_FLAG = (False, True)

# Each knob may depend on those before it. docs/tuning.md says what they do.
SCHEDULE_KNOBS = (
    Knob("vector_bits", (0, 128, 256, 512), 512, fit=_vector_bits),
    Knob("tile", range(1, 1025), 64, applies=_has_features, fit=_tile),
    Knob("unroll", (1, 2, 4, 8, 16, 32), 1, fit=_unroll),
    Knob(
        "tile_tasks", _FLAG, False, applies=lambda d: _has_features(d) and d.chosen["tile"] < d.workload.width
    ),
    Knob(
        "panel_kib",
        range(65537),
        0,
        lambda d: d.format.paneled,
        lambda kib, d: kib if d.panel_for(kib) else 0,
    ),
    Knob("pack", _FLAG, False, applies=lambda d: _has_features(d) and 0 < d.panel_bytes <= _MAX_PACKED_BYTES),
    Knob("index_bits", (16, 32), 32, fit=lambda bits, d: bits if d.panel_columns <= 1 << 16 else 32),
    Knob("order", ("natural", "length", "neighbours"), "natural", fit=_order),
    Knob("threads", range(1, MAX_THREADS + 1), MAX_THREADS, fit=lambda n, d: min(n, d.workload.threads)),
    Knob("chunks", range(1, 65), 4),
    Knob("split", ("rows", "work", "entries"), "work", lambda d: d.chosen["threads"] > 1, _split),
    Knob("prefetch", range(65), 0, applies=_has_features),
    Knob("stream", _FLAG, False, applies=_can_stream),
)

KNOBS = {
    knob.name: knob for knobs in (*(f.knobs for f in FORMATS.values()), SCHEDULE_KNOBS) for knob in knobs
}


def knob_named(name: str) -> Knob:
    if name not in KNOBS:
        raise InputError(f"unknown knob {name!r}: choose from {', '.join(KNOBS)}")
    return KNOBS[name]


def checked(choices: Mapping[str, Any]) -> Config:
    """Refuse unknown knobs and illegal values, which may come from a user or a log."""
    values = {name: knob_named(name).checked(value) for name, value in choices.items() if name != "format"}
    return Config(values, format=format_named(choices.get("format", "csr")).name)


def configure(workload: Workload, format: str, choose: Callable[[Knob], Value]) -> Config:
    """Ask for a value of each knob that applies, in turn, and fit it."""
    chosen: dict[str, Value] = {"format": format}
    draft = Draft(workload, chosen)
    for knob in (*format_named(format).knobs, *SCHEDULE_KNOBS):
        if knob.applies(draft):
            chosen[knob.name] = knob.fit(choose(knob), draft)
    return Config(chosen)


def complete(choices: Mapping[str, Any], workload: Workload) -> Config:
    """The config nearest to these choices, with each knob's default where they leave it out."""
    format = format_named(choices.get("format", "csr"))
    given = {"order": format.orders[0], **choices}
    return configure(workload, format.name, lambda knob: given.get(knob.name, knob.default))
