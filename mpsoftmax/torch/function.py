"""The head's node in the autograd graph."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mpsoftmax.core import loss
from mpsoftmax.core.accumulation import store_gradient
from mpsoftmax.core.call import Backward, Call
from mpsoftmax.core.exchange import Exchange
from mpsoftmax.core.gradient import Gradient
from mpsoftmax.core.shard import in_turn
from mpsoftmax.kernels.shard import TensorShard
from mpsoftmax.torch.collectives import OneRank, Ranks


@dataclass
class Plan:
    """Everything about one call but the tensors that autograd follows."""

    shard: TensorShard
    ranks: Ranks | OneRank
    exchange: Exchange
    labels: Tensor  # (B,) int64
    request: loss.Request
    reduction: str
    # False on the device if a label is bad; None if the host has checked them.
    labels_good: Tensor | None
    # Set by the forward pass.
    call: Call = field(init=False)

    def backward(self, upstream: Tensor) -> tuple[Backward, Tensor]:
        """This call's backward pass, and a scalar that is finite if its gradient is."""
        return Backward(self.call, upstream), torch.dot(upstream, self.call.target_slope)


class ShardedLoss(torch.autograd.Function):
    """Inputs: (b, D) embeddings, and either the parameters or a (B,) `probe`.

    With the parameters, their gradient is stored as usual. The probe's gradient is instead each
    row's upstream factor, from which the optimizer computes theirs.
    """

    @staticmethod
    def forward(
        ctx: Any, plan: Plan, x: Tensor, weight: Tensor | None, bias: Tensor | None,
        probe: Tensor | None,
    ) -> Tensor:  # fmt: skip
        result = loss.forward([plan.shard], plan.exchange, x, [plan.labels], plan.request)
        plan.call, ctx.plan, ctx.dtype = result.calls[0], plan, x.dtype
        # Saving the parameters makes autograd refuse a backward pass after they have changed.
        ctx.save_for_backward(result.gradient, plan.shard.weight, plan.shard.bias)
        value, ctx.divisor = _reduced(plan, result.losses)
        return (
            value if plan.labels_good is None else value.masked_fill_(~plan.labels_good, math.nan)
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        plan, (gradient, weight, bias) = ctx.plan, ctx.saved_tensors
        _, for_x, for_weight, for_bias, for_probe = ctx.needs_input_grad
        with torch.autocast(weight.device.type, enabled=False):
            local, whole = _row_factors(plan, upstream, ctx.divisor)
            x_gradient = None
            if for_x:
                x_gradient = torch.mul(
                    gradient, local, out=torch.empty_like(gradient, dtype=ctx.dtype)
                )
            if not (for_weight or for_bias):
                return None, x_gradient, None, None, whole if for_probe else None
            plan.shard.weight, plan.shard.bias = weight, bias
            out = Gradient(
                torch.empty_like(weight), None if bias is None else torch.empty_like(bias)
            )
            in_turn([store_gradient(plan.shard, [Backward(plan.call, whole)], out, add=False)])
        # The graph may outlive this step. A second backward pass recomputes.
        plan.call.kept.clear()
        return (
            None,
            x_gradient,
            out.weight if for_weight else None,
            out.bias if for_bias else None,
            None,
        )


def _reduced(plan: Plan, losses: Tensor) -> tuple[Tensor, Tensor | int]:
    """The loss, and what its gradient is divided by."""
    if plan.reduction == "none":
        return losses, 1
    (everyone,), ignored = plan.exchange.share(losses), plan.shard.options.ignore_index
    if plan.reduction == "sum":
        return everyone.sum(), 1
    if ignored is None:
        return everyone.mean(), len(everyone)
    count = (plan.labels != ignored).sum()
    # As in PyTorch, the mean of no rows is NaN and has a zero gradient.
    return everyone.sum() / count, count.clamp(min=1)


def _row_factors(plan: Plan, upstream: Tensor, divisor: Tensor | int) -> tuple[Tensor, Tensor]:
    """The factors of this rank's embedding gradients, and of all B rows for the weights.

    The objective is the mean over ranks. DDP takes that mean for the trunk, and here for the head.
    """
    size, batch = plan.ranks.size, len(plan.labels)
    if plan.reduction == "none":
        return upstream[:, None], plan.exchange.share(upstream)[0] / size
    if size > 1:
        upstream = plan.ranks.exchange(plan.exchange.ops, [1] * size).share(upstream[None])[0].sum()
    whole = upstream.expand(batch) / (divisor * size)
    return whole[0] if size == 1 else upstream / divisor, whole
