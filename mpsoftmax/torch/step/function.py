"""A call of the head as a node of the autograd graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mpsoftmax.core.passes import BackwardPass, Gradient, Pass
from mpsoftmax.core.queue import PassQueue
from mpsoftmax.core.shard import Shard, interleave
from mpsoftmax.torch import compat
from mpsoftmax.torch.gradient import unstored_gradient
from mpsoftmax.torch.step.call import Call
from mpsoftmax.torch.step.gradient_value import Term


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the head has no second derivative, so create_graph=True cannot pass through it: "
            "take the penalty's gradient from the trunk's output instead"
        )


class HeadFunction(torch.autograd.Function):
    """Inputs: (b, D) embeddings, and the parameters.

    Nothing goes through `save_for_backward`, which activation checkpointing would mix with another
    run's results.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, labels: Tensor, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.call, ctx.dtype, ctx.arrays = call, x.dtype, (call.shard.weight, call.shard.bias)
        with call.head.ranks.failures:
            value = call.forward(x, labels)
        ctx.version = compat.version(call.shard.weight)
        return value

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        call, arrays, (_, _, for_x, *wanted) = ctx.call, ctx.arrays, ctx.needs_input_grad
        with call.head.ranks.failures:
            refuse_second_derivative()
            if compat.version(arrays[0]) != ctx.version:
                raise RuntimeError(
                    "the head's weight has been modified by an inplace operation since the "
                    "forward pass, so its backward pass would be wrong"
                )
            found = call.backward(grad_output, ctx.dtype if for_x else None, any(wanted))
            gradients: Any = [None] * len(wanted)
            if any(wanted):
                backward = BackwardPass(call.hand_over_pass(), found.grad_output)
                if found.validity is None:
                    gradients = stored_gradient(call.shard, backward, *arrays)
                else:
                    term = Term.of(backward, found.validity, *arrays)
                    gradients = [
                        unstored_gradient(call.head, call.shard, array, term) if needed else None
                        for array, needed in zip(arrays, wanted)
                    ]
            return None, None, found.embeddings, *gradients[: len(wanted)]


def stored_gradient(shard: Shard, backward: Pass, weight: Tensor, bias: Tensor | None) -> Gradient:
    if weight.dtype != torch.float32:
        raise ValueError(
            "weight_dtype='bfloat16' needs a ShardSGD or ShardAdamW, made before the forward pass: "
            "other optimizers would round small updates away"
        )
    out = Gradient(torch.empty_like(weight), None if bias is None else torch.empty_like(bias))
    with torch.autocast(weight.device.type, enabled=False):
        interleave([PassQueue([backward]).store(shard, out, add=False)])
    return out
