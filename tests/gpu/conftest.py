"""The product on torch's and CuPy's arrays: on a GPU if there is one, and otherwise on the stand-in.

These tests also travel in the checking folder, with the kernels that they asked for on the stand-in. So they
import no other test module, and make their matrices in a way that no library's version changes.
"""

import contextlib
import gc
import os
from functools import partial

import numpy as np
import pytest
import torch

import autosparse as asp
from autosparse.hardware import driver

HAS_GPU = "STAND_IN" not in os.environ and torch.cuda.is_available()

_WAITING_OPS = {"aten::_local_scalar_dense", "aten::nonzero", "aten::equal", "aten::allclose"}


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """torch's name for the GPU. On the stand-in that is the CPU, whose tensors pose as a GPU's."""
    torch.manual_seed(0)
    if HAS_GPU:
        return "cuda"
    if "STAND_IN" not in os.environ:
        request.getfixturevalue("stand_in")
    from stand_in.arrays import pose_torch

    pose_torch(partial(monkeypatch.setattr, raising=False))
    return "cpu"


@pytest.fixture
def real_gpu():
    if not HAS_GPU:
        pytest.skip("the stand-in has no streams or CUDA graphs")


@pytest.fixture
def cupy(monkeypatch):
    if HAS_GPU:
        return pytest.importorskip("cupy")
    from stand_in.arrays import pose_cupy

    return pose_cupy(monkeypatch.setitem)


@pytest.fixture
def compile():
    torch.compiler.reset()
    yield partial(torch.compile, fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    torch.compiler.reset()


@pytest.fixture
def coords():
    """60 nodes and 720 unsorted edges, with duplicates, loops, empty rows, and nodes of 300 edges."""
    random = np.random.RandomState(0)
    row, col = random.randint(0, 55, 720), random.randint(0, 60, 720)
    row[:300], col[200:500] = 7, 9
    return np.stack([row, col])[:, random.permutation(720)]


@pytest.fixture
def A(coords):
    values = np.random.RandomState(1).uniform(-1, 1, coords.shape[1]).astype(np.float32)
    return asp.SparseTensor.from_coo(coords, values, shape=(60, 60))


@pytest.fixture
def no_waits(monkeypatch):
    """A context in which the host must not wait for the GPU, through the driver or through torch."""

    @contextlib.contextmanager
    def forbidding():
        with monkeypatch.context() as patch, _torch_must_not_wait(patch):
            for method in ("allocate", "upload", "download", "finish_work"):
                patch.setattr(driver.Context, method, None)
            yield

    gc.collect()  # what an earlier test left may wait as it is freed
    return forbidding


@contextlib.contextmanager
def _torch_must_not_wait(patch):
    if HAS_GPU:
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return
    for owner, name in ((torch.Tensor, "cpu"), (torch.Tensor, "numpy"), (torch, "from_numpy")):
        patch.setattr(owner, name, None)
    with torch.autograd.profiler.profile() as profile:
        yield
    waits = [event for event in profile.function_events if event.name in _WAITING_OPS]
    assert not [event.name for event in waits if not _is_in_assertion(event)]


def _is_in_assertion(event):
    return event is not None and (event.name == "aten::_assert_async" or _is_in_assertion(event.cpu_parent))
