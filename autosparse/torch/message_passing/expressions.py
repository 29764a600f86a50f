"""What a layer has computed for each edge, as a tree whose leaves are tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from autosparse.errors import InputError

Shape = tuple[int, ...]


class Unsupported(Exception):
    """An expression cannot hold this step, so torch must compute it."""


class Refusal(InputError):
    """The layer's call must be made again, without tracing."""


@dataclass(eq=False)
class Leaf:
    """A tensor that is read at each edge's "row", "column" or "entry", or that all edges have "shared".

    It has as many axes as its expression, and is broadcast along those of size 1.
    """

    index: str
    tensor: Any
    version: int = field(init=False)

    def __post_init__(self) -> None:
        self.version = _version(self.tensor)

    @property
    def features(self) -> Shape:
        return tuple(self.tensor.shape[1:])

    @property
    def is_edited(self) -> bool:
        return _version(self.tensor) != self.version

    def current(self) -> Any:
        """Return the tensor, after checking that it still holds what the layer's code read."""
        if self.is_edited:
            raise InputError(
                "the layer edits a tensor in place between computing its messages and aggregating them: "
                "edit a copy, or call autosparse.torch.restore on the layer"
            )
        return self.tensor


@dataclass(eq=False)
class Weights:
    """The softmax of a score over each target's edges. Its features are the score's, reshaped."""

    score: Expression
    features: Shape


@dataclass(eq=False)
class Call:
    """An elementwise function of nodes and numbers."""

    function: str
    args: tuple[Node | float, ...]


@dataclass(eq=False)
class Concatenation:
    """Expressions that are joined along their last axis. It is only ever the root of a tree."""

    parts: tuple[Expression, ...]


Node = Leaf | Weights | Call | Concatenation


@dataclass(eq=False)
class Expression:
    """A tree, with the features and dtype of the tensor that it stands for."""

    node: Node
    features: Shape
    dtype: Any

    @classmethod
    def of(cls, index: str, tensor: Any) -> Expression:
        return cls(Leaf(index, tensor), tuple(tensor.shape[1:]), tensor.dtype)

    def reshaped(self, features: Shape) -> Expression:
        """Return the expression with the same elements for each edge, in another shape."""

        def reshape(leaf: Leaf | Weights) -> Node:
            new = _reshaped_features(leaf.features, self.features, features)
            if isinstance(leaf, Weights):
                return Weights(leaf.score, new)
            return Leaf(leaf.index, leaf.current().reshape(len(leaf.tensor), *new))

        if features == self.features:
            return self
        return Expression(map_leaves(self.node, reshape), features, self.dtype)


def walk(node: Node | float) -> Iterator[Node | float]:
    """Yield the node and everything below it, but not the inside of a softmax or a concatenation."""
    yield node
    if isinstance(node, Call):
        for arg in node.args:
            yield from walk(arg)


def factors_of(node: Any) -> list[Node]:
    if isinstance(node, Call) and node.function == "mul":
        return [factor for arg in node.args for factor in factors_of(arg)]
    return [node]


def map_leaves(node: Any, function: Callable[[Any], Node]) -> Any:
    """Return the tree with each `Leaf` and `Weights` replaced."""
    if isinstance(node, Concatenation):
        raise Unsupported
    if isinstance(node, Call):
        return Call(node.function, tuple(map_leaves(arg, function) for arg in node.args))
    return function(node) if isinstance(node, Leaf | Weights) else node


def _reshaped_features(own: Shape, old: Shape, new: Shape) -> Shape:
    """Return the features of a leaf that is broadcast to `old`, once those are reshaped to `new`."""
    if own == old:
        return new
    if all(size == 1 for size in own):
        return (1,) * len(new)
    if [size for size in old if size != 1] != [size for size in new if size != 1]:
        raise Unsupported
    kept = iter([size for size, full in zip(own, old, strict=True) if full != 1])
    return tuple(1 if size == 1 else next(kept) for size in new)


def _version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else tensor._version
