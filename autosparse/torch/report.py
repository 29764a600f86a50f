"""What `accelerate` says about a model."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Layer:
    """One line of the report: a layer, whether it was replaced, and why."""

    name: str
    kind: str
    replaced: bool
    reason: str
    gain: float | None = None  # the replacement's speed over the layer's, if it was measured
    remark: str | None = None  # what the replacement leaves unfused

    def __str__(self) -> str:
        facts = [] if self.gain is None else [f"{self.gain:.2f}x"]
        facts += [self.reason, *([self.remark] if self.remark else [])]
        action = "replaced" if self.replaced else "skipped "
        return f"{action} {self.name or '(model)'} ({self.kind}): {'; '.join(facts)}"


class Report(list[Layer]):
    """The layers that `accelerate` considered. It prints a line for each, and then the model's gain."""

    gain: float | None = None  # the whole model's speed over what it was, if that was measured
    with_backward = False  # whether the gains include the backward pass

    def __str__(self) -> str:
        lines = list(map(str, self)) or ["no layer that autosparse knows"]
        if self.gain is not None:
            passes = "forward and backward" if self.with_backward else "forward"
            lines.append(f"whole model: {self.gain:.2f}x, {passes}")
        return "\n".join(lines)
