"""Running a model on its example without a trace, and comparing outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from autosparse.errors import AutosparseError

_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4}  # of an output's largest element; for halves, 3%


def run_once(model: Any, example: Any) -> Any:
    """Every run starts from the same random state, buffers and inputs, and leaves them so."""
    example = tree_map_only(
        torch.Tensor, lambda t: t.clone() if t.is_floating_point() and not t.is_sparse else t, example
    )
    buffers = [(m, name, t) for m in model.modules() for name, t in m._buffers.items() if t is not None]
    contents = [(t, t.clone()) for _, _, t in buffers if t.layout is torch.strided]
    try:
        with torch.random.fork_rng(devices=[]):
            if isinstance(example, Mapping):
                return model(**example)
            return model(*example) if type(example) in (tuple, list) else model(example)
    finally:
        for module, name, tensor in buffers:
            module._buffers[name] = tensor
        for tensor, content in (pair for pair in contents if not torch.equal(*pair)):
            tensor.data.copy_(content)


def difference(run: Callable[[], Any], expected: Any) -> str | None:
    try:
        result = run()
    except AutosparseError as error:
        return f"call failed: {error}"
    for ours, theirs in zip(tensors_in(result), tensors_in(expected), strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return (
                f"output was {ours.dtype} {tuple(ours.shape)}, and not {theirs.dtype} {tuple(theirs.shape)}"
            )
        if theirs.is_floating_point() and theirs.numel():
            allowed = _TOLERANCE.get(theirs.dtype, 0.03) * float(theirs.nan_to_num(0, 0, 0).abs().max())
            if not torch.allclose(ours, theirs, 0, allowed, equal_nan=True):
                return f"output differed by {float((ours - theirs).abs().max()):.2g}"
    return None


def tensors_in(output: Any) -> list[Any]:
    return [
        leaf
        for leaf in tree_leaves(output)
        if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided
    ]


@contextmanager
def undisturbed(model: Any) -> Iterator[None]:
    """In eval mode. Afterwards the modes and PyG's cached graphs are as they were."""
    kept = [
        (module, name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if name in ("training", "_cached_edge_index", "_cached_adj_t")
    ]
    try:
        model.eval()
        yield
    finally:
        for module, name, value in kept:
            setattr(module, name, value)
