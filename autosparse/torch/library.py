"""Defining ops in `torch.ops.autosparse`. A call through `custom_op` would cost three times as much."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from autosparse.errors import InputError

LIBRARY = torch.library.Library("autosparse", "FRAGMENT")

# A first call uploads arrays and keeps them, and some tensors are hashed on the host. A replay does neither.
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe


def define(schema: str, result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that registers a function as an op, which gets its tensors detached.

    `result` is the op's fake implementation: it returns an empty tensor of the result's shape and dtype.
    """

    def register(function: Callable[..., Any]) -> Any:
        def detached(*args: Any) -> Any:
            return function(
                *[a.detach() if isinstance(a, torch.Tensor) and a.requires_grad else a for a in args]
            )

        name = LIBRARY.define(f"{function.__name__}{schema}", tags=_TAGS)
        LIBRARY.impl(name, detached, "CompositeExplicitAutograd")
        torch.library.register_fake(f"autosparse::{name}", result, lib=LIBRARY)
        op = getattr(torch.ops.autosparse, name).default
        op.direct = detached  # for a caller who knows that no autograd or tracer is active
        return op

    return register


def gradient_of(op: Any, *, with_result: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that registers a function as an op's backward pass.

    The function takes the names of the wanted gradients, the result's gradient, the result if `with_result`
    is set, and the op's arguments. It returns the gradients by name.
    """

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        values = [output, *inputs] if with_result else list(inputs)
        ctx.others = [None if isinstance(value, torch.Tensor) else value for value in values]
        ctx.save_for_backward(*[value if isinstance(value, torch.Tensor) else None for value in values])

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
            values = [
                other if t is None else t for t, other in zip(ctx.saved_tensors, ctx.others, strict=True)
            ]
            names = [argument.name for argument in op._schema.arguments]
            wanted = {name for name, needed in zip(names, ctx.needs_input_grad, strict=False) if needed}
            found = function(wanted, gradients[0], *values)
            return tuple(found[name] if name in wanted else None for name in names)

        torch.library.register_autograd(op, backward, setup_context=remember, lib=LIBRARY)
        return function

    return register


def has_no_gradient(op: Any) -> None:
    """Make differentiating the op raise an error, so that no gradient is dropped in silence."""

    @gradient_of(op)
    def refuse(*args: Any) -> NoReturn:
        raise InputError(
            f"{op._schema.name} is itself a gradient, and has none: there is no second derivative"
        )


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Ask outside the trace, in which torch 2.8 answers True for `torch.compile` too."""
    return torch.compiler.is_exporting()
