"""One call of the head: its work on the device, and its node in the autograd graph."""

from __future__ import annotations

import math
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpsoftmax.core.loss import losses_and_gradient
from mpsoftmax.core.passes import BackwardPass, ForwardPass, Gradient
from mpsoftmax.core.queue import PassQueue
from mpsoftmax.core.scores import scores_and_gradients
from mpsoftmax.core.shard import Shard, in_turn
from mpsoftmax.core.sharded_call import CallSettings, ShardedCall
from mpsoftmax.engines.operand_copy import operand_copy_of
from mpsoftmax.torch import batch, device_checks, replay
from mpsoftmax.torch.collectives import OneRank, Ranks
from mpsoftmax.torch.deferred import DeferredGradient, Validity, spot_check, version_of
from mpsoftmax.torch.device_checks import DeviceCheck, LaterChecks


class Outcome(NamedTuple):
    value: Any  # the reduced loss, or this rank's (b,) losses or (b, 3) scores
    gradient: Tensor | None  # (b, D) of each row's own loss, or (b, 2, D) of its scores
    forward: ForwardPass
    divisor: Tensor | int  # of the mean
    validity: Validity | None  # for a deferred gradient
    unchecked: batch.Labels | None  # labels that the host has yet to look at


@dataclass
class Call:
    """Everything about a call but the tensors that autograd follows."""

    shard: Shard
    ranks: Ranks | OneRank
    whole: batch.GlobalBatch
    settings: CallSettings
    reduction: str  # "none" for scores
    deferred: DeferredGradient | None
    later: LaterChecks
    # Whether `fixed_batch` applies, so that the call may neither wait nor talk to other hosts.
    fixed: bool
    outcome: Outcome = field(init=False)

    def __post_init__(self) -> None:
        self.exchange = self.ranks.exchange(self.shard.ops, self.whole.sizes)

    def apply(self, x: Tensor, labels: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The result for this rank's (b, D) embeddings, as part of autograd's graph."""
        if self.deferred is None:
            return _HeadFunction.apply(self, labels, x, weight, bias, None)
        columns = 2 if self.settings.for_scores else 1
        shape = (sum(self.whole.sizes), columns) if self.reduction == "none" else ()
        probe = self.deferred.attach(shape, self._make_pass)
        return _HeadFunction.apply(self, labels, x, None, None, probe)

    def _make_pass(self, upstream: Tensor) -> tuple[BackwardPass, Validity]:
        assert self.outcome.validity is not None
        return BackwardPass(self.outcome.forward, upstream), self.outcome.validity

    def run(self, x: Tensor, labels: Tensor) -> Tensor:
        inputs = (x, batch.widened(labels, self.whole), self.settings.key)
        deferred = self.deferred
        if deferred is None or deferred.replay_in_use or not self._launch_bound(x.device):
            outcome = self._compute(*inputs)
        else:
            outcome = self._replayed(deferred, inputs)
        if (unchecked := outcome.unchecked) is not None:
            self.later.add_to_step(unchecked.table, unchecked.test)
        # Autograd's node holds this object, and so this must not hold the node's result.
        self.outcome = outcome._replace(value=None)
        return outcome.value

    def _launch_bound(self, device: torch.device) -> bool:
        """Whether to try CUDA graphs. They hold on to their workspace, against a memory budget."""
        options, weights = self.settings.options, self.shard.weight.numel()
        used = weights if self.settings.key is None else weights * options.sample_rate
        # Narrow heads count as wide ones, which bounds the exponentials that a graph holds.
        small = used * sum(self.whole.sizes) * max(1, 512 / options.width) <= replay.LAUNCH_BOUND
        usable = device.type == "cuda" and not replay.capturing(device)
        return small and usable and options.memory_budget is None

    def _replayed(self, deferred: DeferredGradient, inputs: tuple[Any, ...]) -> Outcome:
        shard, settings = self.shard, self.settings._replace(key=None, margin_state=None)
        operand = operand_copy_of(shard)
        # Asking for the weight's address would count as writing to it.
        weight = (version_of(shard.weight)[0], operand.check(shard.weight) and operand.place)
        arrays = (weight, replay.addresses(shard.bias, self.settings.margin_state))
        signature = (shard, self.whole, settings, self.reduction, self.fixed, arrays)
        outcome = deferred.forward_replay(signature, self._compute, inputs)
        if outcome is not deferred.forward_replay.result:
            return outcome
        deferred.replay_in_use, forward = True, copy(outcome.forward)
        forward.kept = dict(forward.kept)
        return outcome._replace(value=outcome.value.clone(), forward=forward)

    def _compute(self, x: Tensor, labels: Tensor, key: Tensor | int | None) -> Outcome:
        """It exchanges the batch, the shards' reports and, if wanted, the embeddings' gradient."""
        settings, options = self.settings._replace(key=key), self.settings.options
        stamp = batch.fingerprint(options) if self.fixed else None
        embeddings, table = batch.share(self.exchange, x, labels, stamp)
        all_labels, check, good = batch.Labels(table, options.labels), None, None
        if device_checks.reading_waits(table) and (self.deferred is not None or self.fixed):
            classes, good = all_labels.on_device()
        else:
            classes, check = table[:, 0].long(), DeviceCheck(table, all_labels.test)
            # A GPU first gets its work, unless that would change the margin's state.
            if not device_checks.reading_waits(table) or (
                settings.tracking and options.margin_state
            ):
                check.finish()
                check = None
        with torch.autocast(x.device.type, enabled=False):
            call = ShardedCall([self.shard], self.exchange, [(embeddings, classes)], settings)
            compute = scores_and_gradients if settings.for_scores else losses_and_gradient
            values, gradient = compute(call)
            value, divisor = self._reduced(values, classes)
        if check is not None:
            check.finish()
        if good is not None:
            value = torch.where(good, value, math.nan)
        forward, validity = call.forwards[0], None
        if self.deferred is not None:
            finite = (values[:, :2].clamp(min=-1) if settings.for_scores else forward.slopes).sum()
            validity = Validity(finite * 0, good, spot_check(self.shard.weight).clone())
        unchecked = None
        if good is not None and self.fixed:
            self.later.alarm_unless(good, table, all_labels.test)
        elif good is not None:
            unchecked = all_labels._replace(table=table.contiguous())
        return Outcome(value, gradient, forward, divisor, validity, unchecked)

    def _reduced(self, values: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | int]:
        if self.reduction == "none":
            return self.exchange.own_rows(values).clone(), 1
        if self.reduction == "sum":
            return values.sum(), 1
        if (ignored := self.settings.options.ignore_index) is None:
            return values.mean(), len(values)
        count = (labels != ignored).sum()
        # As in PyTorch, the mean of no rows is NaN and has a zero gradient.
        return values.sum() / count, count.clamp(min=1)

    def row_factors(self, upstream: Tensor, for_weight: bool) -> tuple[Tensor, Tensor | None]:
        """The factors of this rank's embedding gradients, and of all B rows for the weights.

        The objective is the mean over ranks: DDP takes it for the trunk, and this for the head.
        It takes one small all-gather.
        """
        size = self.ranks.size
        if self.reduction == "none":
            local = upstream[:, :2] if self.settings.for_scores else upstream[:, None]
            return local, self.exchange.share(local)[0] / size if for_weight else None
        if isinstance(self.ranks, Ranks):
            upstream = self.exchange.gather([upstream]).sum()
        local = upstream / self.outcome.divisor
        return local, local / size if size > 1 else local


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


class _HeadFunction(torch.autograd.Function):
    """Inputs: (b, D) embeddings, and either the parameters or a deferred gradient's probe.

    With the parameters, their gradient is stored as usual. The probe's gradient is instead the
    rows' upstream factor, from which the optimizer computes theirs. Nothing goes through
    `save_for_backward`, which activation checkpointing would mix with another run's results.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, labels: Tensor, x: Tensor, *parameters: Any) -> Tensor:
        ctx.call, ctx.dtype, ctx.weight = call, x.dtype, call.shard.weight
        with call.ranks.failures:
            value = call.run(x, labels)
        ctx.version = version_of(ctx.weight)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.call.ranks.failures:
            refuse_second_derivative()
            if version_of(ctx.weight) != ctx.version:
                raise RuntimeError(
                    "the head's weight has been modified by an inplace operation since the "
                    "forward pass, so its backward pass would be wrong"
                )
            return None, None, *_gradients(ctx, upstream)


def _gradients(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    call, (*_, for_x, for_weight, for_bias, for_probe) = ctx.call, ctx.needs_input_grad
    local, whole = call.row_factors(upstream, for_weight or for_bias or for_probe)
    gradient, forward, x_gradient = call.outcome.gradient, call.outcome.forward, None
    if for_x and gradient.ndim == 3:
        x_gradient = (gradient * local[:, :, None]).sum(1).to(ctx.dtype)
    elif for_x:
        x_gradient = torch.mul(gradient, local, out=torch.empty_like(gradient, dtype=ctx.dtype))
    if not (for_weight or for_bias):
        return x_gradient, None, None, whole if for_probe else None
    refuse_stored_gradient(ctx.weight)
    bias = None if forward.bias is None else torch.empty_like(forward.bias)
    out = Gradient(torch.empty_like(ctx.weight), bias)
    with torch.autocast(upstream.device.type, enabled=False):
        in_turn([PassQueue([BackwardPass(forward, whole)]).store(call.shard, out, add=False)])
    # The graph may outlive this step. A second backward pass recomputes.
    forward.kept.clear()
    return x_gradient, out.weight if for_weight else None, bias if for_bias else None, None
