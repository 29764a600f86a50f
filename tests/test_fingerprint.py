"""What is derived from a tensor is served again only for the same contents."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune
from torch_geometric.nn import SAGEConv

from autosparse.torch import accelerate
from autosparse.torch.memo import derived, fingerprint


def path(nodes):
    return torch.stack([torch.arange(nodes - 1), torch.arange(1, nodes)])


def swap(tensor, i, j):
    tensor[:, [i, j]] = tensor[:, [j, i]]


def reverse_edge(tensor, i, j):
    tensor[:, i] = tensor[:, i].flip(0)


def reverse_span(tensor, i, j):
    tensor[:, i:j] = tensor[:, i:j].flip(1)


def shift(tensor, i, j):
    tensor[:, i:j] = tensor[:, i:j].roll(1, 1)


def add_and_subtract(tensor, i, j):
    tensor[0, i] += 1
    tensor[0, j] -= 1


@given(
    edit=st.sampled_from([swap, reverse_edge, reverse_span, shift, add_and_subtract]),
    dtype=st.sampled_from([torch.int64, torch.int32, torch.float32, torch.bfloat16, torch.uint8]),
    is_mask=st.booleans(),
    nodes=st.sampled_from([200, 2000, 20_000]),
    distance=st.integers(1, 64),
)
def test_fingerprints_are_equal_only_for_equal_contents(edit, dtype, is_mask, nodes, distance):
    original = (path(nodes) % 3 == 0 if is_mask else path(nodes)).to(dtype)
    contents = {}
    for place in range(40):
        edited = original.clone()
        edit(edited, place, place + distance)
        assert torch.equal(contents.setdefault(fingerprint(edited), edited), edited)
        assert fingerprint(edited.T.contiguous().T) == fingerprint(edited)


def test_shape_and_dtype_are_part_of_a_fingerprint():
    zeros = torch.zeros(6)
    tensors = [zeros, zeros.view(2, 3), zeros.int(), zeros.bool(), zeros[0], zeros[:1], zeros[:0]]
    assert len(set(map(fingerprint, tensors))) == len(tensors)


@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def test_a_ring_differs_from_its_reverse(device):
    ring = (path(4097) % 4096).to(device)
    assert fingerprint(ring) != fingerprint(ring.flip(0))


def test_each_graph_gets_its_own_answer(monkeypatch):
    for limit in ("_HUGE", "_LARGE", "_TINY"):  # or else so small a graph would not be hashed
        monkeypatch.setattr(f"autosparse.torch.message_passing.history.{limit}", 0)
    x, original = torch.randn(2000, 4), SAGEConv(4, 4)
    fast = accelerate(SAGEConv(4, 4), (x, path(2000)), measure=False)
    fast.load_state_dict(original.state_dict())
    for place in (10, 14):
        reverse_edge(edges := path(2000), place, None)
        torch.testing.assert_close(fast(x, edges), original(x, edges))


def test_opposite_moves_in_a_pruning_mask_are_followed():
    x, layer = torch.randn(3, 128), nn.Linear(128, 128)
    accelerate(prune.custom_from_mask(layer, "weight", torch.eye(128)), x, measure=False)
    for step in range(0, 40, 2):
        layer.weight_mask.data[[0, 100]] = torch.eye(128)[[step, 100 - step]]
        expected = nn.functional.linear(x, layer.weight_orig * layer.weight_mask, layer.bias)
        torch.testing.assert_close(layer(x), expected)


def test_a_frozen_tensor_is_not_mistaken_for_an_earlier_one_at_its_address():
    weight, memory = torch.ones(4), torch.zeros(4).numpy()
    for value in (1, 2):
        memory.fill(value)
        mask = torch.from_numpy(memory)
        assert derived("sum", [weight, mask], mask.sum, frozen=True) == 4 * value
