"""A call of the head as a node of the autograd graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mpsoftmax.core.passes import BackwardPass, Gradient
from mpsoftmax.core.queue import PassQueue
from mpsoftmax.core.shard import interleave
from mpsoftmax.torch.gradient import version_of
from mpsoftmax.torch.step.call import Call
from mpsoftmax.torch.step.probe import Probe


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the head has no second derivative, so create_graph=True cannot pass through it: "
            "take the penalty's gradient from the trunk's output instead"
        )


def refuse_stored_gradient(weight: Tensor) -> None:
    if weight.dtype != torch.float32:
        raise ValueError(
            "weight_dtype='bfloat16' needs a ShardSGD or ShardAdamW, made before the forward pass, "
            "and a weight without hooks: other optimizers would round small updates away"
        )


class HeadFunction(torch.autograd.Function):
    """Inputs: (b, D) embeddings, and either the parameters or a `Probe`'s tensor.

    With the parameters, their gradient is stored as usual. The probe instead gets the backward
    pass, from which the optimizer computes theirs. Nothing goes through `save_for_backward`,
    which activation checkpointing would mix with another run's results.
    """

    @staticmethod
    def forward(
        ctx: Any, call: Call, probe: Probe | None, labels: Tensor, x: Tensor, *sources: Tensor
    ) -> Tensor:
        ctx.call, ctx.probe, ctx.dtype, ctx.weight = call, probe, x.dtype, call.shard.weight
        with call.ranks.failures:
            value = call.forward(x, labels)
        ctx.version = version_of(ctx.weight)
        return value

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        call, (_, _, _, for_x, *for_parameters) = ctx.call, ctx.needs_input_grad
        with call.ranks.failures:
            refuse_second_derivative()
            if version_of(ctx.weight) != ctx.version:
                raise RuntimeError(
                    "the head's weight has been modified by an inplace operation since the "
                    "forward pass, so its backward pass would be wrong"
                )
            found = call.backward(grad_output, ctx.dtype if for_x else None, any(for_parameters))
            backward = BackwardPass(call.forward_pass, found.grad_output)
            stored: list[Tensor | None] = [None] * len(for_parameters)
            if ctx.probe is not None:
                ctx.probe.send(backward, found.validity)
            elif any(for_parameters):
                gradient = _stored_gradient(call, backward, ctx.weight)
                stored = [g if wanted else None for g, wanted in zip(gradient, for_parameters)]
            return None, None, None, found.embeddings, *stored


def _stored_gradient(call: Call, backward: BackwardPass, weight: Tensor) -> Gradient:
    refuse_stored_gradient(weight)
    bias = backward.forward.bias
    out = Gradient(torch.empty_like(weight), None if bias is None else torch.empty_like(bias))
    with torch.autocast(weight.device.type, enabled=False):
        interleave([PassQueue([backward]).store(call.shard, out, add=False)])
    # The graph may outlive this step. A second backward pass recomputes.
    backward.forward.kept.clear()
    return out
