"""Makes a forward and a backward function two operators, which `torch.compile` leaves whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from mpsoftmax.torch.linear_loss.operands import computing_on
from mpsoftmax.torch.linear_loss.records import (
    INPUTS_SCHEMA,
    SETTINGS_SCHEMA,
    Inputs,
    Results,
    Settings,
)

Found = TypeVar("Found", bound=tuple[Tensor, ...])


def differentiable_operator(
    name: str,
    forward: Callable[[Inputs, Settings], Found],
    backward: Callable[[Inputs, Settings, Found, Sequence[Tensor], Sequence[bool]], Results],
    kind: Any,
    differentiable: int,
) -> Callable[..., tuple[Tensor, ...]]:
    """It takes the fields of `Inputs` and of `Settings`, and returns those of `kind`.

    That is the named tuple that `forward` returns. `kind.zeros(inputs, settings)` has its shapes,
    and its first `differentiable` fields have gradients. `backward` gets it again, with the
    objective's derivatives for those fields, and which of the layer's gradients are wanted.
    """
    fields, count = f"{INPUTS_SCHEMA}, {SETTINGS_SCHEMA}", len(Inputs._fields)

    def records(arguments: Sequence[Any]) -> tuple[Inputs, Settings]:
        return Inputs(*arguments[:count]), Settings(*arguments[count:])

    def run_forward(*arguments: Any) -> tuple[Tensor, ...]:
        with computing_on(arguments[0]):
            return tuple(forward(*records(arguments)))

    def run_backward(found: Any, grad_outputs: Any, wanted: Any, *arguments: Any) -> list[Tensor]:
        with computing_on(arguments[0]):
            out = backward(*records(arguments), kind(*found), grad_outputs, wanted)
        return _in_their_types(out, arguments)

    def gradient_shapes(found: Any, grad_outputs: Any, wanted: Any, *arguments: Any) -> Any:
        return _in_their_types(Results.zeros(records(arguments)[0], wanted), arguments)

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*output[differentiable:])
        ctx.save_for_backward(*inputs[:count], *output)
        ctx.settings = inputs[count:]

    def differentiate(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad
        own = (saved[count:], grad_outputs[:differentiable], wanted[:3])
        gradients = second(*own, *saved[:count], *ctx.settings)
        return tuple(gradients.pop(0) if each else None for each in wanted)

    schema = f"({fields}) -> ({', '.join('Tensor' for _ in kind._fields)})"
    first = torch.library.custom_op(name, run_forward, mutates_args=(), schema=schema)
    first.register_fake(lambda *arguments: tuple(kind.zeros(*records(arguments))))
    first.register_autograd(differentiate, setup_context=save)
    schema = f"(Tensor[] found, Tensor[] grad_outputs, bool[] wanted, {fields}) -> Tensor[]"
    second = torch.library.custom_op(
        name + "_backward", run_backward, mutates_args=(), schema=schema
    )
    second.register_fake(gradient_shapes)
    return first


def _in_their_types(out: Results, inputs: Sequence[Any]) -> list[Tensor]:
    return [found.to(like.dtype) for found, like in zip(out[1:], inputs) if found is not None]
