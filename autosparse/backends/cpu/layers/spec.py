"""What decides the code of a layer's kernel, and the numbers that it is told at run time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from autosparse.backends.cpu.layers.layout import SLICE
from autosparse.hardware.devices import Cpu

PER_WORD = {"int8": 4, "bfloat16": 2, "float32": 1}  # the values of each precision in 32 bits
INT8_LIMIT = 127  # -128 is never used, so that two products cannot saturate 16 bits
LEAST_PEAK = 2.0**-120  # of the numbers that share a scale. The limit divided by this is still finite
MAX_HEIGHT = 256
MOST_PIXELS = 1 << 30  # of one image, which a kernel counts in 32 bits

# Where a kernel finds its tokens. A convolution's tokens are its output pixels, and its columns are the input
# channels of each tap. "shifted" is for one whose every tap reads the flattened image at a fixed distance.
Source = Literal["rows", "shifted", "gathered"]


class Call(NamedTuple):
    """The dtypes of a call's arrays, and the activation that follows the bias."""

    operand: str
    result: str
    bias: str | None = None
    activation: str | None = None


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """A spec holds nothing of a weight, so layers share kernels. Its repr is the key of the kernel cache."""

    device: Cpu
    precision: str
    call: Call
    source: Source
    panel: int
    blocks: bool
    is_ragged: bool  # whether the rows or the columns end in the middle of a vector
    looks_up: bool  # whether a vector's lanes hold the rows of a slice, and not tokens
    lanes: int
    band: int  # the most tokens of one task
    group_rows: int = 1  # that are summed at once
    prefetch: int  # steps ahead. Unless it is 0, the next tokens' operands and results are prefetched too

    @property
    def per_word(self) -> int:
        return PER_WORD[self.precision]

    @property
    def offsets_per_word(self) -> int:
        return 1 if self.blocks else self.per_word

    @property
    def accumulator(self) -> str:
        return "int32" if self.precision == "int8" else "float32"


def zero_point(device: Cpu) -> int:
    """Return what is added to each int8 activation. VNNI takes one of its factors without a sign."""
    return 128 if device.widest("int8_dot") and device.isa != "neon" else 0


class Window(NamedTuple):
    """How a convolution moves along one axis of the image."""

    size: Any
    outputs: Any
    taps: Any
    stride: Any
    padding: Any  # before the first element
    dilation: Any


class Geometry(NamedTuple):
    """A convolution's settings. Each is a pair: down the image, and across it."""

    stride: tuple[int, ...]
    before: tuple[int, ...]  # the padding
    after: tuple[int, ...]
    dilation: tuple[int, ...]

    def windows(self, image: Sequence[int], taps: Sequence[int]) -> list[Window]:
        """Return the window for each axis of an image, under a filter of this size."""
        windows = []
        for size, count, stride, before, after, dilation in zip(image, taps, *self, strict=True):
            outputs = (before + size + after - dilation * (count - 1) - 1) // stride + 1
            windows.append(Window(size, outputs, count, stride, before, dilation))
        return windows

    def result_shape(self, images: Sequence[Any], weight: Sequence[int]) -> tuple[Any, ...]:
        """Return the result's shape, from those of the images and of the weight."""
        return *images[:-3], weight[0], *(window.outputs for window in self.windows(images[-2:], weight[2:]))


class Sizes(NamedTuple):
    """A kernel's first array. The fields are integers in Python, and expressions in the generator."""

    rows: Any
    channels: Any  # the columns of a linear layer
    height: Any
    chunks: Any
    panels: Any
    parts: Any  # the tasks that share a band's chunks
    first_token: Any
    end_token: Any

    def line_words(self, spec: LayerSpec) -> Any:
        """Return the distance between two tokens in `lines`. A gap keeps them in different cache sets."""
        return self.panels * (spec.panel // spec.per_word) + SLICE

    def scratch_words(self, spec: LayerSpec) -> dict[str, Any]:
        """Return the length of each part of one thread's scratch. Each is whole cache lines."""
        lines = spec.band if spec.looks_up else spec.lanes if spec.source == "rows" else 0
        return {
            "scales": MAX_HEIGHT,
            "sums": MAX_HEIGHT * spec.band,
            "turned": MAX_HEIGHT * spec.lanes,
            "lines": lines * self.line_words(spec),
            "packed": 0 if spec.looks_up else spec.band * self.line_words(spec),
        }
