"""The head's node in the autograd graph."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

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
from mpsoftmax.torch import batch, replay
from mpsoftmax.torch.collectives import OneRank, Ranks
from mpsoftmax.torch.late import LateGradient, Soundness


class Scores(NamedTuple):
    loss: Tensor
    gradient: Tensor | None  # (b, D), of each row's own loss
    call: Call
    divisor: Tensor | int  # of the mean
    soundness: Soundness | None  # for a late gradient


@dataclass
class Plan:
    """Everything about one call but the tensors that autograd follows."""

    shard: TensorShard
    ranks: Ranks | OneRank
    exchange: Exchange
    labels: batch.SharedClasses
    request: loss.Request
    reduction: str
    late: LateGradient | None
    # Set by the forward pass.
    call: Call = field(init=False)
    soundness: Soundness | None = field(init=False)

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The loss of this rank's (b, D) embeddings, as part of autograd's graph."""
        if self.late is None:
            return _ShardedLoss.apply(self, x, weight, bias, None)
        probe = self.shard.ops.empty(self.labels.values.shape if self.reduction == "none" else ())
        probe.requires_grad_().register_hook(self._hand_over)
        return _ShardedLoss.apply(self, x, None, None, probe)

    def _hand_over(self, upstream: Tensor) -> None:
        assert self.late is not None and self.soundness is not None
        self.late.add(Backward(self.call, upstream), self.soundness)

    def score(self, x: Tensor) -> Scores:
        if self.late is None or self.late.replay_in_use or not self._launch_bound(x):
            return self._score(x, self.labels.values, self.request.key)
        shard, request, forward = self.shard, self.request, self.late.forward_replay
        signature = (
            shard, self.reduction, request.dtype, request.training, request.embedding_gradient,
            replay.addresses(shard.weight, shard.bias, request.statistics),
        )  # fmt: skip
        key = (
            [torch.full((), request.key, device=x.device)] if shard.options.sample_rate < 1 else []
        )
        scores = forward(signature, self._score, [x, self.labels.values, *key])
        if scores is not forward.result:
            return scores
        self.late.replay_in_use = True
        call = replace(scores.call, kept=dict(scores.call.kept))
        return scores._replace(loss=scores.loss.clone(), call=call)

    def _launch_bound(self, x: Tensor) -> bool:
        """Whether to try a CUDA graph.

        With several ranks, collectives cut the step into pieces. And a graph holds on to its
        workspace, which someone who sets a memory budget does not want.
        """
        options = self.shard.options
        classes = options.num_classes * (options.sample_rate if self.request.training else 1)
        small = x.numel() * classes <= replay.LAUNCH_BOUND
        return small and x.is_cuda and self.ranks.size == 1 and options.memory_budget is None

    def _score(self, x: Tensor, labels: Tensor, key: Tensor | int = 0) -> Scores:
        with torch.autocast(x.device.type, enabled=False):
            labels, good = self.labels._replace(values=labels).as_int64()
            request = replace(self.request, key=key)
            losses, gradient, (call,) = loss.forward(
                [self.shard], self.exchange, x, [labels], request
            )
            value, divisor = self._reduced(losses, labels)
            if good is not None:
                value.masked_fill_(~good, math.nan)
            soundness = None if self.late is None else Soundness(call.target_slope.sum() * 0, good)
        return Scores(value, gradient, call, divisor, soundness)

    def _reduced(self, losses: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | int]:
        if self.reduction == "none":
            return losses, 1
        (everyone,), ignored = self.exchange.share(losses), self.shard.options.ignore_index
        if self.reduction == "sum":
            return everyone.sum(), 1
        if ignored is None:
            return everyone.mean(), len(everyone)
        count = (labels != ignored).sum()
        # As in PyTorch, the mean of no rows is NaN and has a zero gradient.
        return everyone.sum() / count, count.clamp(min=1)

    def row_factors(self, upstream: Tensor, divisor: Tensor | int) -> tuple[Tensor, Tensor]:
        """The factors of this rank's embedding gradients, and of all B rows for the weights.

        The objective is the mean over ranks: DDP takes it for the trunk, and this for the head.
        """
        size = self.ranks.size
        if self.reduction == "none":
            return upstream[:, None], self.exchange.share(upstream)[0] / size
        if size > 1:
            upstream = (
                self.ranks.exchange(self.shard.ops, [1] * size).share(upstream[None])[0].sum()
            )
        local = upstream / divisor
        return local, local / size if size > 1 else local


class _ShardedLoss(torch.autograd.Function):
    """Inputs: (b, D) embeddings, and either the parameters or a `probe`.

    With the parameters, their gradient is stored as usual. The probe's gradient is instead the
    rows' upstream factor, from which the optimizer computes theirs.
    """

    @staticmethod
    def forward(
        ctx: Any, plan: Plan, x: Tensor, weight: Tensor | None, bias: Tensor | None,
        probe: Tensor | None,
    ) -> Tensor:  # fmt: skip
        value, gradient, plan.call, ctx.divisor, plan.soundness = plan.score(x)
        ctx.plan, ctx.dtype = plan, x.dtype
        # Saving the parameters makes autograd refuse a backward pass after they have changed.
        ctx.save_for_backward(gradient, plan.shard.weight, plan.shard.bias)
        return value

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        plan, (gradient, weight, bias) = ctx.plan, ctx.saved_tensors
        _, for_x, for_weight, for_bias, for_probe = ctx.needs_input_grad
        (local, whole), x_gradient = plan.row_factors(upstream, ctx.divisor), None
        if for_x:
            x_gradient = torch.mul(gradient, local, out=torch.empty_like(gradient, dtype=ctx.dtype))
        if not (for_weight or for_bias):
            return None, x_gradient, None, None, whole if for_probe else None
        plan.shard.weight, plan.shard.bias = weight, bias
        out = Gradient(torch.empty_like(weight), None if bias is None else torch.empty_like(bias))
        with torch.autocast(weight.device.type, enabled=False):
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
