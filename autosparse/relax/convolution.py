"""Emitting a convolution with a constant sparse weight as a call in a Relax function."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from autosparse.backends.cpu.layers.spec import MOST_PIXELS, Call, Geometry
from autosparse.backends.cpu.layers.weight import LayerWeight
from autosparse.hardware.devices import cpu_for
from autosparse.records.location import Database
from autosparse.relax.linking import dtype_of, launch, layer_named, relax, shape_of


def is_covered(call: Any) -> bool:
    """Return whether the kernels can compute this `relax.nn.conv2d`. Only its batch axis may be symbolic."""
    attrs, images = call.attrs, call.args[0]
    if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout, attrs.groups) != (
        "NCHW",
        "OIHW",
        "NCHW",
        1,
    ):
        return False
    if any(
        dtype_of(x) != "float32" or not isinstance(x.ty.shape, relax.ShapeExpr) for x in (call, *call.args)
    ):
        return False
    sizes = shape_of(images)[1:]
    return all(isinstance(size, int) for size in sizes) and 0 < sizes[1] * sizes[2] < MOST_PIXELS


@dataclass(frozen=True)
class ConvolutionCall:
    weight: LayerWeight
    geometry: Geometry
    operands: dict[str, Any]  # any bias, and then the images
    relu: bool

    @classmethod
    def of(
        cls, call: Any, weight: np.ndarray, bias: Any, relu: bool, target: str, threads: int | None
    ) -> ConvolutionCall:
        device, attrs = cpu_for(target), call.attrs
        stride, padding, dilation = (
            tuple(map(int, x)) for x in (attrs.strides, attrs.padding, attrs.dilation)
        )
        operands = ({} if bias is None else {"bias": bias}) | {"images": call.args[0]}
        packed = LayerWeight.of(weight, None, device, device.thread_limit(threads))
        return cls(packed, Geometry(stride, padding[:2], padding[2:], dilation), operands, relu)

    def emit(self, builder: Any, db: Database) -> Any:
        weight, shape = self.weight, shape_of(self.operands["images"])
        call = Call(
            "float32",
            "float32",
            "float32" if "bias" in self.operands else None,
            "relu" if self.relu else None,
        )
        [stage] = weight.convolution(call, shape, self.geometry)
        outputs = [
            relax.TensorType(self.geometry.result_shape(shape, weight.shape), "float32"),
            relax.TensorType((weight.threads * stage.scratch_words,), "int32"),
        ]
        inputs = [*stage.arguments, *self.operands.values()]
        return launch(builder, layer_named(stage.spec), stage.tasks, weight.threads, inputs, outputs)[0]
