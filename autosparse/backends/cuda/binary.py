"""A compiled kernel: its machine code, and the launches that make up one call of it."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from autosparse.backends.cuda import nvrtc
from autosparse.hardware import driver

_DEFINITION = re.compile(r"__launch_bounds__\((\d+)(?:, \d+)?\) (over_([a-z]+)_(\d+))\(([^)]*)\) \{")


class Launch(NamedTuple):
    function: str
    grid: str  # what its threads range over
    block_threads: int
    parameters: list[str]  # each is an address or an int64


@dataclass(frozen=True, eq=False)
class Binary:
    launches: list[Launch]
    cubin: bytes
    _loaded: dict[int, list[Any]] = field(default_factory=dict)  # the functions on each GPU

    @classmethod
    def compile(cls, source: str, arch: str) -> Binary:
        """Compile generated source, whose functions' signatures say how to launch them."""
        definitions = sorted(_DEFINITION.findall(source), key=lambda groups: int(groups[3]))
        launches = [
            Launch(function, grid, int(threads), re.findall(r"(\w+)(?:,|$)", parameters))
            for threads, function, grid, _, parameters in definitions
        ]
        return cls(launches, nvrtc.compile_cubin(source, arch))

    @classmethod
    def from_bytes(cls, contents: bytes) -> Binary:
        header, _, cubin = contents.partition(b"\n")
        return cls([Launch(*fields) for fields in json.loads(header)], cubin)

    def to_bytes(self) -> bytes:
        return json.dumps(self.launches).encode() + b"\n" + self.cubin

    def functions(self, context: driver.Context) -> list[Any]:
        """Return each launch's function on a GPU, which loads the code at the first request."""
        if context.ordinal not in self._loaded:
            names = [launch.function for launch in self.launches]
            self._loaded[context.ordinal] = context.load(self.cubin, names)
        return self._loaded[context.ordinal]
