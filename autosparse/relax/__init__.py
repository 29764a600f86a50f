"""Sparse kernels in TVM Relax modules."""

from autosparse.relax.emitting import emit
from autosparse.relax.frontends import from_onnx, from_torch
from autosparse.relax.linking import link
from autosparse.relax.operand import Sparse
from autosparse.relax.sparsify import Sparsify

__all__ = ["Sparse", "Sparsify", "emit", "from_onnx", "from_torch", "link"]
