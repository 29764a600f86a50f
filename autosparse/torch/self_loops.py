"""Replacing a graph's self-loops on a GPU, with no wait.

PyG removes the old loops with a mask, whose size the host must wait for. Here they lead to a spare target
node instead, whose result the layer drops.
"""

from __future__ import annotations

from typing import Any

import torch

from autosparse.torch.device_sorting import keep_sorted


def replace_loops(edges: Any, loops: int, targets: int) -> Any:
    """Return the edges with a new loop on the first `loops` nodes. The spare node is number `targets`."""
    source, target = edges
    still_invalid = target + (target >= targets)  # so that a bad index is not taken for the spare node
    diverted = torch.stack([source, still_invalid.masked_fill(source == target, targets)])
    new_loops = torch.arange(loops, dtype=edges.dtype, device=edges.device).expand(2, loops)
    return keep_sorted(torch.cat([diverted, new_loops], dim=1))


def weights_after_replacing(edges: Any, weights: Any, nodes: int, default: float) -> Any:
    """Return the weights for `replace_loops`. A new loop takes that of the node's old one, if it had any."""
    source, target = edges
    is_loop = source == target
    of_loops = weights.new_full((nodes + 1,), default).index_put(
        (source.masked_fill(~is_loop, nodes),), weights
    )
    return torch.cat([weights.masked_fill(is_loop, 0), of_loops[:nodes]])
