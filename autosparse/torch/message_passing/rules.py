"""What torch's functions do to an `EdgeTensor`. A rule raises `Unsupported` wherever it is unsure."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from autosparse.ops.graph_passes import draw_dropout
from autosparse.torch.message_passing import kernels
from autosparse.torch.message_passing.edge_tensor import RULES, EdgeTensor
from autosparse.torch.message_passing.edges import Edges, plain
from autosparse.torch.message_passing.expressions import (
    Call,
    Concatenation,
    Expression,
    Leaf,
    Node,
    Unsupported,
    Weights,
    map_leaves,
    walk,
)
from autosparse.torch.message_passing.passes import run_pass
from autosparse.torch.message_passing.tracing import is_dense, is_dense_float

Rule = Callable[..., Any]

_MOST_NODES = 24  # of a tree, since the terms of its gradients grow much faster than it does
_BINARY = ("add", "sub", "mul", "div", "maximum", "minimum")
_UNARY = ("neg", "abs", "exp", "log", "sqrt", "tanh", "square", "relu", "sigmoid", "silu")
_PARAMETERS = {"leaky_relu": ("negative_slope", 0.01), "elu": ("alpha", 1.0), "pow": ("exponent", None)}
_ONLY_ON_NODES = ("gelu", "softplus", "selu", "celu", "mish", "relu6", "hardtanh")  # kernels have none
# A node that no edge reads may be outside these functions' domain, and would get NaN as its gradient.
_ONLY_ON_EDGES = ("div", "pow", "exp", "log", "sqrt")
_OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv", "pow": "pow", "neg": "neg"}


def _register(rule: Rule, *names: str) -> None:
    """Make this the rule of the functions and methods with these names."""
    for name in names:
        for owner in (torch, torch.Tensor, F):
            if hasattr(owner, name):
                RULES[getattr(owner, name)] = rule


def _rule(*names: str) -> Callable[[Rule], Rule]:
    """Register a function as a rule, for the calls whose arguments it accepts."""

    def register(function: Rule) -> Rule:
        signature = inspect.signature(function)

        def rule(*args: Any, **options: Any) -> Any:
            try:
                signature.bind(*args, **options)
            except TypeError:
                raise Unsupported from None
            return function(*args, **options)

        _register(rule, *names)
        return function

    return register


def _require(condition: Any) -> None:
    if not condition:
        raise Unsupported


# Elementwise functions


def _elementwise(name: str, *args: Any, inplace: bool = False, **options: Any) -> Any:
    _require(args and "out" not in options and not any(map(torch.is_tensor, options.values())))
    if inplace:
        return _in_place(name, *args, **options)
    tensors = [arg for arg in args if isinstance(arg, EdgeTensor)]
    _require(tensors)
    rank = len(tensors[0].expression.features) + 1
    count = 2 if name in _BINARY else 1
    operands = [_operand(arg, tensors[0], rank) for arg in args[:count]]
    _require(len(operands) == count and not any(map(torch.is_tensor, args[count:])))

    sides = {operand.node.index if isinstance(operand.node, Leaf) else None for operand in operands}
    if name not in _ONLY_ON_EDGES and sides - {"shared"} in ({"row"}, {"column"}):
        shared = [arg for arg in args if is_dense(arg)]
        on_nodes = [
            _rows_for_step(arg.edges, _leaf(arg.expression), *shared) if isinstance(arg, EdgeTensor) else arg
            for arg in args
        ]
        if name in _BINARY and not torch.is_tensor(on_nodes[0]):
            on_nodes[0] = torch.tensor(on_nodes[0], dtype=torch.float64)
        result = (getattr(F, name, None) or getattr(torch, name))(*on_nodes, **options)
        return tensors[0].like(Expression.of(_leaf(tensors[0].expression).index, result))

    node = Call(name, (*(operand.node for operand in operands), *_parameters(name, args[count:], options)))
    _require(name not in _ONLY_ON_NODES and len(list(walk(node))) <= _MOST_NODES)
    features = tuple(map(max, operands[0].features, operands[-1].features))
    _require(
        all(
            size in (1, full) for each in operands for size, full in zip(each.features, features, strict=True)
        )
    )
    dtype = functools.reduce(torch.promote_types, [operand.dtype for operand in operands])
    return tensors[0].like(Expression(node, features, dtype))


def _rows_for_step(edges: Edges, leaf: Leaf, *parameters: Any) -> Any:
    return edges.rows_for_step(leaf.index, leaf.current(), *parameters)


def _operand(value: Any, like: EdgeTensor, rank: int) -> Expression:
    """Return an argument of an elementwise function as an expression of this rank."""
    if isinstance(value, EdgeTensor):
        expression = value.expression
        _require(len(expression.features) + 1 == rank and not isinstance(expression.node, Concatenation))
        return expression
    if isinstance(value, int | float):  # as an operand, so that another number needs no other kernel
        value = torch.full((), value, dtype=torch.float64, device=like.edges.device)
    _require(is_dense(value) and value.device == like.edges.device)
    _require(not value.is_complex() and value.dim() <= rank and value.numel())
    dtype = value.dtype if value.dim() and value.is_floating_point() else like.expression.dtype
    if value.dim() < rank:
        value = value.reshape(*[1] * (rank - value.dim()), *value.shape)
    _require(value.shape[0] in (1, like.edges.count))
    return Expression(
        Leaf("shared" if value.shape[0] == 1 else "entry", value), tuple(value.shape[1:]), dtype
    )


def _parameters(name: str, args: Sequence[Any], options: dict[str, Any]) -> list[float]:
    if name not in _PARAMETERS:
        _require(not args and not options)
        return []
    keyword, default = _PARAMETERS[name]
    _require(len(args) + len(options) <= 1 and options.keys() <= {keyword})
    value: Any = args[0] if args else options.get(keyword, default)
    _require(isinstance(value, int | float))
    return [value]


def _in_place(name: str, *args: Any, **options: Any) -> Any:
    tensor = args[0]
    _require(isinstance(tensor, EdgeTensor) and not tensor.is_aliased)
    old, new = tensor.expression, _elementwise(name, *args, **options).expression
    _require((new.features, new.dtype) == (old.features, old.dtype))
    tensor.expression = new
    return tensor


def _reflected(name: str, tensor: Any, other: Any) -> Any:
    return _elementwise(name, other, tensor)


def _leaf(expression: Expression) -> Leaf:
    if not isinstance(expression.node, Leaf):
        raise Unsupported
    return expression.node


for _name in (*_BINARY, *_UNARY, *_PARAMETERS, *_ONLY_ON_NODES):
    _register(partial(_elementwise, _name), _name)
    _register(partial(_in_place, _name), f"{_name}_")
for _name, _symbol in _OPERATORS.items():
    _register(partial(_elementwise, _name), f"__{_symbol}__")
    _register(partial(_in_place, _name), f"__i{_symbol}__")
    _register(partial(_reflected, _name), f"__r{_symbol}__")


@_rule("dropout")
def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    _require(0 <= p <= 1)
    if not training or p == 0:
        return input
    _require(isinstance(input.expression.node, Weights))
    if input.edges.on_gpu:
        factors = F.dropout(input.new_ones(input.shape), p)
    else:
        factors = dropout_factors(input.shape, p).to(input.dtype)
    return _elementwise("mul", input, factors, inplace=inplace)


def dropout_factors(shape: Sequence[int], share: float) -> Any:
    """Return dropout's factors, which a kernel draws from torch's seed.

    torch itself would take longer to draw them than the attention takes to run.
    """
    bits, seed = torch.empty(shape, dtype=torch.int32), int(torch.randint(1 << 62, ()))
    kept = int(np.float32(1 / (1 - share or 1)).view(np.int32))
    run_pass(draw_dropout, bits.numel(), (bits.numel(), seed, round(share * 2**32), kept), bits)
    return bits.view(torch.float32)


# Shapes


def _reshape(function: Any, tensor: Any = None, /, *args: Any, **options: Any) -> Any:
    _require(isinstance(tensor, EdgeTensor) and not any(map(torch.is_tensor, (*args, *options.values()))))

    def view(real: Any) -> Any:
        return function(real, *args, **options)

    result = view(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    _require(result.shape[:1] == (tensor.edges.count,) and result.dtype == tensor.dtype)
    return tensor.viewed(tensor.expression.reshaped(tuple(result.shape[1:])), view)


for _name in ("view", "reshape", "unsqueeze", "squeeze", "flatten", "unflatten"):
    _register(partial(_reshape, getattr(torch.Tensor, _name)), _name)


@_rule("contiguous")
def _contiguous(tensor: Any) -> Any:
    _require(not tensor.is_aliased)
    return tensor


@_rule("__getitem__")
def _getitem(tensor: Any, index: Any) -> Any:
    _require(isinstance(tensor, EdgeTensor) and type(index) is tuple and index)
    _require(all(item is None or item is ... or type(item) in (int, slice) for item in index))
    taken = sum(type(item) in (int, slice) for item in index)
    _require(index[0] == slice(None) or (index[0] is ... and taken < tensor.dim()))
    if all(item in (None, ..., slice(None)) for item in index):
        return _reshape(torch.Tensor.__getitem__, tensor, index)
    keeps_last_axis = ... not in index and None not in index and taken < tensor.dim()

    def select(expression: Expression) -> Expression:
        def select_leaf(leaf: Any) -> Node:
            _require(isinstance(leaf, Leaf) and leaf.features == expression.features)
            return Leaf(leaf.index, leaf.current()[index])

        node = expression.node
        if isinstance(node, Concatenation) and keeps_last_axis:
            node = Concatenation(tuple(map(select, node.parts)))
        else:
            node = map_leaves(node, select_leaf)
        features = torch.empty(1, *expression.features, device="meta")[index].shape[1:]
        _require(all(features))
        return Expression(node, tuple(features), expression.dtype)

    return tensor.viewed(select(tensor.expression), lambda real: real[index])


@_rule("cat", "concat")
def _cat(tensors: Any, dim: int = 0) -> Any:
    first = next(tensor for tensor in tensors if isinstance(tensor, EdgeTensor))
    rank = first.dim()
    _require(rank > 1 and dim in (-1, rank - 1))
    _require(all(t.shape[:-1] == first.shape[:-1] and t.dtype == first.dtype for t in tensors))
    parts = tuple(_operand(tensor, first, rank) for tensor in tensors)
    features = *first.shape[1:-1], sum(tensor.shape[-1] for tensor in tensors)
    return first.like(Expression(Concatenation(parts), features, first.dtype))


@_rule("stack")
def _stack(tensors: Any, dim: int = 0) -> Any:
    """Stack expressions of one form, such as the towers of a `PNAConv`, leaf by leaf."""
    _require(all(isinstance(tensor, EdgeTensor) for tensor in tensors))
    first = tensors[0]
    _require(dim not in (0, -first.dim() - 1))
    _require(all((tensor.shape, tensor.dtype) == (first.shape, first.dtype) for tensor in tensors))

    def stack(nodes: Sequence[Any]) -> Any:
        node = nodes[0]
        _require(all(type(other) is type(node) for other in nodes))
        if isinstance(node, Call):
            _require(all(other.function == node.function for other in nodes))
            return Call(node.function, tuple(map(stack, zip(*(n.args for n in nodes), strict=True))))
        if isinstance(node, Leaf):
            _require(all((n.index, n.features) == (node.index, node.features) for n in nodes))
            return Leaf(node.index, torch.stack([other.current() for other in nodes], dim))
        _require(isinstance(node, int | float) and len(set(nodes)) == 1)
        return node

    shape = list(first.shape)
    node = stack([tensor.expression.node for tensor in tensors])
    shape.insert(dim % (len(shape) + 1), len(tensors))
    return first.like(Expression(node, tuple(shape[1:]), first.dtype))


# Sums over features


@_rule("sum")
def _sum(tensor: Any, dim: Any = None, keepdim: bool = False) -> Any:
    expression = tensor.expression
    _require(expression.features and dim in (-1, len(expression.features)))
    if isinstance(leaf := expression.node, Leaf):
        return tensor.like(Expression.of(leaf.index, leaf.current().sum(-1, keepdim)))
    _require(not isinstance(expression.node, Concatenation))
    result = kernels.summed(tensor.edges, expression)
    return result.unsqueeze(-1) if keepdim else result


@_rule("linear")
def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    """Apply a linear map to the nodes, if its input is made of their rows by adding and concatenating."""
    _require(isinstance(input, EdgeTensor) and is_dense_float(weight) and weight.dim() == 2)
    _require(input.dim() > 1 and input.shape[-1] == weight.shape[1])
    _require(bias is None or (is_dense_float(bias) and bias.dim() == 1))
    node = input.expression.node
    parts = node.parts if isinstance(node, Concatenation) else (input.expression,)
    addends = [_addends(part.node, part.features) for part in parts]
    totals: dict[str, Any] = {}
    for leaves, columns in zip(addends, weight.split([p.features[-1] for p in parts], 1), strict=True):
        for leaf, is_negated in leaves:
            rows = _rows_for_step(input.edges, leaf, columns).to(input.dtype)
            product = F.linear(rows, -columns if is_negated else columns, bias)
            totals[leaf.index] = totals[leaf.index] + product if leaf.index in totals else product
            bias = None
    nodes: list[Node] = [Leaf(index, total) for index, total in totals.items()]
    total = functools.reduce(lambda a, b: Call("add", (a, b)), nodes)
    return input.like(Expression(total, tuple(product.shape[1:]), product.dtype))


@_rule("matmul", "__matmul__", "mm")
def _matmul(input: Any, other: Any) -> Any:
    _require(is_dense_float(other) and other.dim() == 2)
    return _linear(input, other.T)


def _addends(node: Any, features: tuple[int, ...], is_negated: bool = False) -> list[tuple[Leaf, bool]]:
    """Return the leaves that a node is the sum of, each with whether it is subtracted."""
    if isinstance(node, Call) and node.function in ("add", "sub"):
        left, right = node.args
        negates_right = is_negated != (node.function == "sub")
        return _addends(left, features, is_negated) + _addends(right, features, negates_right)
    _require(isinstance(node, Leaf) and node.features == features)
    return [(node, is_negated)]


# Aggregation, as `torch_geometric.utils.scatter` writes it


@_rule("expand_as")
def _expand_as(tensor: Any, other: Any) -> Any:
    _require(not isinstance(tensor, EdgeTensor))
    return tensor.expand(other.shape)


@_rule("scatter_add_")
def _scatter_add(out: Any, dim: int, index: Any, src: Any) -> Any:
    _require_targets(out, dim, index, src)
    return out.add_(kernels.aggregated(src.edges, src.expression, "sum"))


@_rule("scatter_reduce_")
def _scatter_reduce(out: Any, dim: int, index: Any, src: Any, reduce: str, include_self: bool = True) -> Any:
    _require(reduce in ("amax", "amin") and not include_self and out.is_cpu)
    _require_targets(out, dim, index, src)
    _require(not out.requires_grad and not out.any())  # a target without edges keeps its zeros
    return out.copy_(kernels.aggregated(src.edges, src.expression, reduce.removeprefix("a")))


def _require_targets(out: Any, dim: int, index: Any, src: Any) -> None:
    """Require that a scatter sends each edge's whole row to the edge's target."""
    _require(isinstance(src, EdgeTensor) and is_dense_float(out) and is_dense(index := plain(index)))
    _require(dim in (0, -src.dim()) and index.shape == src.shape and out.shape[1:] == src.shape[1:])
    _require(out.dim() == src.dim() and out.dtype == src.dtype)
    _require(all(index.size(axis) == 1 or index.stride(axis) == 0 for axis in range(1, index.dim())))
    targets = index.as_strided(index.shape[:1], index.stride()[:1])
    _require(src.edges.side_of(targets) == "row" and src.edges.accepts("row", len(out)))
