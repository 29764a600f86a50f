"""A user's choice of format, which leaves the schedule open."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from autosparse.errors import InputError
from autosparse.formats import FAMILIES, FORMATS, format_named
from autosparse.knobs import Value


@dataclass(frozen=True)
class Pin:
    """A format or family of formats, with fixed values for some of its knobs. The default pins nothing."""

    name: str | None = None
    knobs: Mapping[str, Value] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str | None, *, block: tuple[int, int] | None = None, **options: Value) -> Pin:
        """Check a user's format and options, and return their pin."""
        if name is not None and (not isinstance(name, str) or name not in {*FORMATS, *FAMILIES}):
            raise InputError(f"unknown format {name!r}: choose from {', '.join([*FORMATS, *FAMILIES])}")
        if block is not None:
            if not isinstance(block, tuple | list) or len(block) != 2:
                raise InputError(f"block must be (rows, columns), got {block!r}")
            options |= {"block_rows": block[0], "block_cols": block[1]}
        own = {knob.name: knob for knob in format_named(cls(name).formats[0]).knobs}
        if unknown := sorted(options.keys() - own.keys()):
            raise InputError(
                f"format {name!r} has no {unknown[0]}; it takes {', '.join(own) or 'no options'}"
            )
        return cls(name, {option: own[option].checked(value) for option, value in options.items()})

    @property
    def formats(self) -> tuple[str, ...]:
        return tuple(FORMATS) if self.name is None else FAMILIES.get(self.name, (self.name,))

    def admits(self, config: Mapping[str, Any]) -> bool:
        """Return whether the config has a pinned format, and the pinned value of each knob that applies."""
        return config["format"] in self.formats and all(
            config.get(name, value) == value for name, value in self.knobs.items()
        )
