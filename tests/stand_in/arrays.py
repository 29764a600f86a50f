"""torch's and CuPy's arrays on the stand-in, whose memory is the host's."""

import contextlib
import sys
from types import SimpleNamespace

import numpy as np
import torch
from torch._dynamo.variables import ConstantVariable, TensorVariable  # before it can see the pose

from autosparse.runtime import call_cache

STREAM = 0x5EED0  # the current one, which is not the default


def pose_torch(setattr):
    """Make every torch tensor tell autosparse that it is on the GPU. To torch itself it stays on the CPU."""
    type_of = call_cache._type_of

    def posing_type_of(array):
        *others, device = type_of(array)
        return *others, torch.device("cuda", 0) if isinstance(array, torch.Tensor) else device

    setattr(call_cache, "_type_of", posing_type_of)
    setattr(torch.Tensor, "is_cuda", property(lambda tensor: True))
    setattr(torch.Tensor, "is_cpu", property(lambda tensor: False))
    setattr(torch.Tensor, "get_device", lambda tensor: 0)
    setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: STREAM)
    setattr(TensorVariable, "method_attr_is_cuda", lambda *args: ConstantVariable.create(True))


class _CupyDevice(contextlib.nullcontext):
    id, __hash__ = 0, None


class _CupyArray(np.ndarray):
    device = _CupyDevice()
    data = property(lambda self: SimpleNamespace(ptr=self.ctypes.data))

    def get(self):
        return np.array(self)


def pose_cupy(setitem):
    """Install and return a module with the little of CuPy that autosparse and its tests use."""
    cupy = SimpleNamespace(
        ndarray=_CupyArray,
        empty=_CupyArray,
        array=lambda array, order="C", blocking=False: np.array(array, order=order).view(_CupyArray),
        argsort=lambda array: np.argsort(array, kind="stable").view(_CupyArray),
        cuda=SimpleNamespace(get_current_stream=lambda device: SimpleNamespace(ptr=STREAM)),
    )
    setitem(sys.modules, "cupy", cupy)
    return cupy
