"""The feature axes that a kernel loops over, and how each array steps along them.

An iteration space has some outer axes, then the one that is summed, then the inner one. An array that is
broadcast along an axis has a stride of zero there, so nothing is copied.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from autosparse.concurrency.lazy import cached_property
from autosparse.ops.formulas import Formula, Shape

HEADS, SUMMED, INNER = -3, -2, -1
RESULT = "out"

_SYMBOLIC_AXES = 4  # a symbolic kernel has at least this many, so that it serves most ranks


@dataclass(frozen=True)
class IterationSpace:
    """The extents of a kernel's feature loops, with each array's strides along them."""

    extents: Shape
    names: tuple[str, ...]  # the operands, and last the result
    strides: tuple[Shape, ...]  # of each array, in elements: along its first axis, then along each extent

    @classmethod
    def of(cls, formula: Formula, features: Mapping[str, Shape]) -> IterationSpace:
        """Broadcast the operands' features together, and merge the axes that can be one loop."""
        shapes = [formula.aligned(name, shape) for name, shape in features.items()]
        extents = (1, *formula.extents(features))
        shapes.append((*extents[:SUMMED], 1, extents[INNER]))
        axes = list(zip(extents, *(_strides(shape, len(extents)) for shape in shapes), strict=True))
        outer = _merged([axis for axis in axes[:SUMMED] if axis[0] != 1])
        inner = axes[INNER]
        if formula.spread >= formula.operands.keys():  # nothing depends on where the inner axis starts
            loops = [*outer, inner] if inner[0] != 1 else outer
            *outer, inner = _merged(loops) or [inner]
        extents, *strides = zip(*(outer or axes[:1]), axes[SUMMED], inner, strict=True)
        firsts = map(math.prod, shapes)
        return cls(extents, (*features, RESULT), tuple((n, *s) for n, s in zip(firsts, strides, strict=True)))

    @cached_property
    def size(self) -> int:
        """Roughly the number of elements that are processed for each entry."""
        return math.prod(self.extents[:SUMMED]) * max(self.extents[SUMMED:])

    def padded(self) -> IterationSpace:
        """Return the same space with leading axes of extent 1, up to the rank of a symbolic kernel."""
        more = max(0, _SYMBOLIC_AXES - len(self.extents))
        strides = tuple((first, *[0] * more, *rest) for first, *rest in self.strides)
        return IterationSpace((1,) * more + self.extents, self.names, strides)

    def symbolic(self) -> IterationSpace:
        """Return the space that stands for all of this rank. Its kernel reads `numbers` at run time."""
        axes = len(self.padded().extents)
        return IterationSpace((-1,) * axes, self.names, ((-1,) * (axes + 1),) * len(self.names))

    def numbers(self) -> list[int]:
        """Return the extents and strides as one list, in the order that a symbolic kernel reads them."""
        iteration = self.padded()
        return [*iteration.extents, *(stride for strides in iteration.strides for stride in strides)]


def _strides(shape: Shape, axes: int) -> list[int]:
    shape = (1,) * (axes - len(shape)) + shape
    return [0 if extent == 1 else math.prod(shape[axis + 1 :]) for axis, extent in enumerate(shape)]


def _merged(axes: list[Shape]) -> list[Shape]:
    """Merge adjacent axes that every array walks as one. Each axis is an extent followed by its strides."""
    merged: list[Shape] = []
    for extent, *strides in axes:
        if merged and list(merged[-1][1:]) == [stride * extent for stride in strides]:
            extent *= merged.pop()[0]
        merged.append((extent, *strides))
    return merged
