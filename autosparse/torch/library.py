"""Defining an op in `torch.ops.autosparse`. `custom_op` would cost three times as much a call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from autosparse.errors import InputError

LIBRARY = torch.library.Library("autosparse", "FRAGMENT")


def define(schema: str, result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """`result` makes an empty one. The function itself gets tensors that autograd does not follow."""

    def register(function: Callable[..., Any]) -> Any:
        def detached(*args: Any) -> Any:
            return function(
                *[a.detach() if isinstance(a, torch.Tensor) and a.requires_grad else a for a in args]
            )

        name = LIBRARY.define(f"{function.__name__}{schema}", tags=torch.Tag.pt2_compliant_tag)
        LIBRARY.impl(name, detached, "CompositeExplicitAutograd")
        torch.library.register_fake(f"autosparse::{name}", result, lib=LIBRARY)
        op = getattr(torch.ops.autosparse, name).default
        op.direct = detached  # for a caller who knows that nothing is watching
        return op

    return register


def gradient_of(op: Any, *, with_result: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The function takes the wanted names, the result's gradient, perhaps the result, and the arguments."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        values = [*[output] * with_result, *inputs]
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
    @gradient_of(op)
    def refuse(*args: Any) -> NoReturn:
        raise InputError(
            f"{op._schema.name} is itself a gradient, and has none: there is no second derivative"
        )
