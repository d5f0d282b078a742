"""The head's node in the autograd graph."""

from __future__ import annotations

import math
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mpsoftmax.core.exchange import Exchange
from mpsoftmax.core.loss import losses_and_gradient
from mpsoftmax.core.passes import BackwardPass, ForwardPass, Gradient
from mpsoftmax.core.queue import PassQueue
from mpsoftmax.core.scores import CallSettings, ShardedCall
from mpsoftmax.core.shard import Shard, in_turn
from mpsoftmax.torch import batch, replay
from mpsoftmax.torch.collectives import OneRank, Ranks
from mpsoftmax.torch.deferred import DeferredGradient, Validity


class _Outcome(NamedTuple):
    loss: Tensor
    gradient: Tensor | None  # (b, D), of each row's own loss
    forward: ForwardPass
    divisor: Tensor | int  # of the mean
    validity: Validity | None  # for a deferred gradient


@dataclass
class Call:
    """Everything about one call but the tensors that autograd follows."""

    shard: Shard
    ranks: Ranks | OneRank
    exchange: Exchange
    labels: batch.SharedClasses
    settings: CallSettings
    reduction: str
    deferred: DeferredGradient | None
    # Set by the forward pass.
    forward: ForwardPass = field(init=False)
    validity: Validity | None = field(init=False)

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The loss of this rank's (b, D) embeddings, as part of autograd's graph."""
        if self.deferred is None:
            return _ShardedLoss.apply(self, x, weight, bias, None)
        probe = self.shard.ops.empty(
            (len(self.labels.values), 1) if self.reduction == "none" else ()
        )
        probe.requires_grad_().register_hook(self._hand_over)
        return _ShardedLoss.apply(self, x, None, None, probe)

    def _hand_over(self, upstream: Tensor) -> None:
        assert self.deferred is not None and self.validity is not None
        self.deferred.add(BackwardPass(self.forward, upstream), self.validity)

    def score(self, x: Tensor) -> _Outcome:
        if self.deferred is None or self.deferred.replay_in_use or not self._launch_bound(x):
            return self._score(x, self.labels.values, self.settings.key)
        shard, settings, forward = self.shard, self.settings, self.deferred.forward_replay
        arrays = replay.addresses(shard.weight, shard.bias, settings.margin_state)
        signature = (shard, self.reduction, settings._replace(key=0, margin_state=None), arrays)
        key = (
            [torch.full((), settings.key, device=x.device)]
            if settings.options.sample_rate < 1
            else []
        )
        scores = forward(signature, self._score, [x, self.labels.values, *key])
        if scores is not forward.result:
            return scores
        self.deferred.replay_in_use = True
        own = copy(scores.forward)
        own.kept = dict(own.kept)
        return scores._replace(loss=scores.loss.clone(), forward=own)

    def _launch_bound(self, x: Tensor) -> bool:
        """Whether to try a CUDA graph.

        With several ranks, collectives cut the step into pieces. And a graph holds on to its
        workspace, which someone who sets a memory budget does not want.
        """
        options = self.settings.options
        classes = options.num_classes * (options.sample_rate if self.settings.training else 1)
        small = x.numel() * classes <= replay.LAUNCH_BOUND
        return small and x.is_cuda and self.ranks.size == 1 and options.memory_budget is None

    def _score(self, x: Tensor, labels: Tensor, key: Tensor | int = 0) -> _Outcome:
        with torch.autocast(x.device.type, enabled=False):
            labels, good = self.labels._replace(values=labels).as_int64()
            inputs = [(self.exchange.share(x.float())[0], labels)]
            call = ShardedCall([self.shard], self.exchange, inputs, self.settings._replace(key=key))
            (losses, gradient), (forward,) = losses_and_gradient(call), call.forwards
            value, divisor = self._reduced(losses, labels)
            if good is not None:
                value.masked_fill_(~good, math.nan)
            validity = None if self.deferred is None else Validity(forward.slopes.sum() * 0, good)
        return _Outcome(value, gradient, forward, divisor, validity)

    def _reduced(self, losses: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | int]:
        if self.reduction == "none":
            return self.exchange.own_rows(losses).clone(), 1
        everyone, ignored = losses, self.settings.options.ignore_index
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
            return upstream[:, None], self.exchange.share(upstream[:, None])[0] / size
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
        ctx: Any, call: Call, x: Tensor, weight: Tensor | None, bias: Tensor | None,
        probe: Tensor | None,
    ) -> Tensor:  # fmt: skip
        value, gradient, call.forward, ctx.divisor, call.validity = call.score(x)
        ctx.call, ctx.dtype = call, x.dtype
        # Saving the parameters makes autograd refuse a backward pass after they have changed.
        ctx.save_for_backward(gradient, call.shard.weight, call.shard.bias)
        return value

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        call, (gradient, weight, bias) = ctx.call, ctx.saved_tensors
        _, for_x, for_weight, for_bias, for_probe = ctx.needs_input_grad
        (local, whole), x_gradient = call.row_factors(upstream, ctx.divisor), None
        if for_x:
            x_gradient = torch.mul(gradient, local, out=torch.empty_like(gradient, dtype=ctx.dtype))
        if not (for_weight or for_bias):
            return None, x_gradient, None, None, whole if for_probe else None
        out = Gradient(torch.empty_like(weight), None if bias is None else torch.empty_like(bias))
        with torch.autocast(weight.device.type, enabled=False):
            in_turn(
                [PassQueue([BackwardPass(call.forward, whole)]).store(call.shard, out, add=False)]
            )
        # The graph may outlive this step. A second backward pass recomputes.
        call.forward.kept.clear()
        return (
            None,
            x_gradient,
            out.weight if for_weight else None,
            out.bias if for_bias else None,
            None,
        )
