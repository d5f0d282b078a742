"""The chunks' loop as one operator, which `torch.compile` leaves whole, and its backward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mpsoftmax.torch.linear_loss import chunks, labels
from mpsoftmax.torch.linear_loss.operands import computing_on, gradient_dtype
from mpsoftmax.torch.linear_loss.records import (
    INPUTS_SCHEMA,
    SETTINGS_SCHEMA,
    Inputs,
    Results,
    Settings,
)

_SCHEMA = f"({INPUTS_SCHEMA}, Tensor? grad_output, bool[] wanted, {SETTINGS_SCHEMA}) -> Tensor[]"


@torch.library.custom_op("mpsoftmax::linear_cross_entropy", mutates_args=(), schema=_SCHEMA)
def _operator(*arguments: Any) -> list[Tensor]:
    """The losses, followed by the wanted gradients."""
    inputs, (grad_output, wanted) = Inputs(*arguments[:6]), arguments[6:8]
    with computing_on(inputs.x):
        out = chunks.losses_and_gradients(inputs, grad_output, wanted, Settings(*arguments[8:]))
    if out.weight is not None:
        out = out._replace(weight=out.weight.to(gradient_dtype(inputs.weight)))
    return [array for array in out if array is not None]


@_operator.register_fake
def _shapes(*arguments: Any) -> list[Tensor]:
    inputs, wanted = Inputs(*arguments[:6]), arguments[7]
    out = Results.empty(inputs, wanted, gradient_dtype(inputs.weight))
    return [array for array in out if array is not None]


def wanted_gradients(inputs: Inputs) -> list[bool]:
    learning = torch.is_grad_enabled()
    arrays = (inputs.x, inputs.weight, inputs.bias)
    return [learning and array is not None and array.requires_grad for array in arrays]


def reduced_loss(inputs: Inputs, reduction: str, settings: Settings) -> Tensor:
    return _Loss.apply(*inputs, reduction, wanted_gradients(inputs), settings)


class _Loss(torch.autograd.Function):
    """For a mean or a sum, the forward pass computes the gradients and the backward scales them.

    Otherwise, and on a second backward pass, the loop runs again with the derivatives then known.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        inputs, (reduction, wanted, settings) = Inputs(*arguments[:6]), arguments[6:]
        divisor = labels.divisor(inputs, reduction, settings.ignore_index)
        early = reduction != "none" and any(wanted)
        grad_output = divisor.expand(inputs.labels.shape).reciprocal() if early else None
        wanted_now = [early and each for each in wanted]
        losses, *gradients = _operator(*inputs, grad_output, wanted_now, *settings)
        ctx.save_for_backward(*inputs, divisor, *gradients)
        ctx.wanted, ctx.settings, ctx.has_gradients = wanted, settings, early
        return losses if reduction == "none" else losses.sum() / divisor

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        compiling, saved = torch.compiler.is_compiling(), ctx.saved_tensors
        if not compiling and torch.is_grad_enabled():
            raise RuntimeError(
                "linear_cross_entropy has no second derivative, so create_graph=True cannot pass "
                "through it"
            )
        inputs, divisor, gradients = Inputs(*saved[:6]), saved[6], saved[7:]
        dtypes = [array.dtype for array, wanted in zip(saved, ctx.wanted) if wanted]
        if not ctx.has_gradients:
            grad_output = (grad_output / divisor).expand(inputs.labels.shape)
            gradients = _operator(*inputs, grad_output, ctx.wanted, *ctx.settings)[1:]
        elif compiling:
            gradients = [gradient.float() * grad_output for gradient in gradients]
        else:
            ctx.has_gradients = False
            gradients = [
                _scaled(array, grad_output, dtype) for array, dtype in zip(gradients, dtypes)
            ]
        found = [gradient.to(dtype) for gradient, dtype in zip(gradients, dtypes)]
        return (*(found.pop(0) if wanted else None for wanted in ctx.wanted), *[None] * 6)


def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """In place if the type stays, since the weight's gradient is as large as the weight."""
    # `data` leaves the saved tensor's version alone, which a second backward pass would check.
    gradient = gradient.data
    out = gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
    if chunks.engine_for(gradient.device, gradient.numel()) != "triton":
        # With a dimension, the factor is not rounded to a 16-bit gradient's type.
        return torch.mul(gradient, factor.reshape(1), out=out)
    from mpsoftmax.engines.triton.chunk_rows import scale

    with computing_on(gradient):
        scale(gradient, factor, out)
    return out
