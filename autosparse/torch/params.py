"""An operator's parameters as constants, while torch.compile traces the code that passes them.

The compiler cannot follow a user's function over terms. So the function is run on small tensors, which
makes the compiler watch all that it reads, and the term is read off the graph nodes that this leaves.
"""

from __future__ import annotations

import inspect
import json
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from autosparse.errors import InputTypeError
from autosparse.ops.terms import Operand, Term, term_from_json, trace

_traced: list[str] = []  # from `_read_graph` to `_latest`, both of which run as the compiler traces


def constant_params(params: dict[str, Any], built_in: bool) -> str:
    """Return the parameters as JSON. torch.compile traces this, and compiles again if they change."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    names: list[str] = []
    numbers: list[Any] = []
    functions: list[str | None] = []
    for name, value in params.items():
        names.append(name)
        if callable(value):
            numbers.append(None)
            functions.append(_traced_function(value, 2 if built_in else _required_arguments(value)))
        else:
            numbers.append(guard_scalar(value) if isinstance(value, (int, float)) else value)
            functions.append(None)
    return _as_json(names, numbers, functions)


def params_from_json(text: str) -> dict[str, Any]:
    return {
        name: value if function is None else _function_from_json(function)
        for name, value, function in json.loads(text)
    }


def _function_from_json(text: str) -> Any:
    term, *parameters = map(term_from_json, json.loads(text))
    return term.as_function(*parameters)


def _required_arguments(function: Any) -> int:
    return len([p for p in inspect.signature(function).parameters.values() if p.default is p.empty])


def _traced_function(function: Any, count: int) -> str:
    from torch._dynamo.comptime import comptime

    arguments = [torch.ones(1, 1) for _ in range(count)]
    result = function(*arguments)  # noqa: F841 (`_read_graph` reads both)
    comptime(_read_graph)
    return _latest()


def _read_graph(context: Any) -> None:
    nodes = [proxy.node for proxy in context.get_local("arguments").as_proxy()]
    parameters = [Operand(f"argument {n}", "kernel") for n in range(len(nodes))]
    result = context.get_local("result").as_proxy()
    term = trace(
        "the function",
        lambda *terms: _evaluate(getattr(result, "node", result), dict(zip(nodes, terms, strict=True))),
        *parameters,
    )
    _traced.append(json.dumps([each.to_json() for each in (term, *parameters)]))


def _evaluate(node: Any, known: dict[Any, Term]) -> Any:
    """Do to terms what the graph's node and those before it do to tensors."""
    if not isinstance(node, torch.fx.Node):
        return node
    if node not in known:
        known[node] = _evaluate_node(node, known)
    return known[node]


def _evaluate_node(node: Any, known: dict[Any, Term]) -> Any:
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    example = node.meta.get("example_value")
    if isinstance(example, torch.SymInt | torch.SymFloat):
        return guard_scalar(example)
    if node.op not in ("call_function", "call_method"):
        raise InputTypeError("a formula can hold its operands and real numbers, got Tensor")
    args = [_evaluate(argument, known) for argument in node.args]
    options: Mapping[str, Any] = {name: _evaluate(value, known) for name, value in node.kwargs.items()}
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **options)
    name = node.target.__name__
    if name.startswith("wrapped_"):  # NumPy's function, method or operator
        name = name.removeprefix("wrapped_")
        return (getattr(np, name, None) or getattr(operator, name))(*args, **options)
    return node.target(*args, **options)


@torch.compiler.assume_constant_result
def _latest() -> str:
    return _traced.pop()


@torch.compiler.assume_constant_result
def _as_json(names: list[str], numbers: list[Any], functions: list[str | None]) -> str:
    return json.dumps(list(zip(names, numbers, functions, strict=True)))
