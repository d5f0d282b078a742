"""The built-in loss: plain code over the row scores, which the framework differentiates."""

from __future__ import annotations

import math

from mpsoftmax.core.engine import FusedMargin
from mpsoftmax.core.margins import ArcFace, CosFace, MarginInputs, square_root
from mpsoftmax.core.ops import Array, Elementwise
from mpsoftmax.core.options import Options
from mpsoftmax.core.passes import FLOOR
from mpsoftmax.core.sharded_call import Report, ShardedCall


def soft_cap(f: Elementwise, logits: Array, cap: float | None) -> Array:
    """A masked class's minus infinity stays."""
    return logits if cap is None else f.where(logits < FLOOR, logits, f.tanh(logits / cap) * cap)


def row_losses(f: Elementwise, options: Options, scores: Report, inputs: MarginInputs) -> Array:
    """(B,) the cross-entropy after the margin, and 0 for an ignored row."""
    margin, target = options.margin, soft_cap(f, scores.target, options.softcap)
    if margin is not None:
        target = margin._target(f, target / margin.scale, inputs) * margin.scale
    losses = f.softplus(scores.others - target)
    if options.label_smoothing:
        mean = (scores.logit_sum - scores.target + target) / scores.class_count
        losses = losses + (target - mean) * options.label_smoothing
    if margin is not None and (penalty := margin._penalty(f, inputs)) is not None:
        losses = losses + penalty
    return losses * scores.counted


def fused_margin(options: Options) -> FusedMargin | None:
    """The one test of whether an engine may compute the loss in a kernel of its own."""
    margin = options.margin
    if options.label_smoothing or options.softcap is not None:
        return None
    if margin is None or type(margin) is CosFace:
        return FusedMargin(drop=0.0 if margin is None else margin.margin)
    if type(margin) is not ArcFace:
        return None
    cos_m, sin_m = math.cos(margin.margin), math.sin(margin.margin)
    if margin.easy_margin:
        return FusedMargin(cos_m, sin_m, 0.0)
    return FusedMargin(cos_m, sin_m, -cos_m, margin.margin * sin_m)


def losses_and_gradient(call: ShardedCall) -> tuple[Array, Array]:
    """All (B,) losses and, if asked for, the (b, D) gradient of this process's rows' own.

    The backward pass only has to scale that gradient, row by row.
    """
    settings, fused, length_slopes = call.settings, None, None
    inputs = _margin_inputs(call)
    reports = call.scan()
    if (margin := fused_margin(settings.options)) is not None:
        fused = call.shards[0].engine.fused_loss(reports, margin, settings.options.scale)
    if fused is not None:
        losses, others, slopes = fused
    else:
        scores = call.merge(reports)
        others, (losses, slopes, length_slopes) = scores.others, _plain_loss(call, scores, inputs)
    if settings.embedding_gradient or settings.weight_gradient:
        call.record(others, slopes)
    if not settings.embedding_gradient:
        return losses, None
    gradient, ops, own_rows = call.embedding_gradient(), call.ops, call.exchange.own_rows
    if length_slopes is not None:
        directions, _ = ops.unit_rows(ops.widen(own_rows(call.embeddings)))
        ops.add_scaled_rows(gradient, directions, own_rows(length_slopes))
    return losses, gradient


def _margin_inputs(call: ShardedCall) -> MarginInputs:
    """Also tells the shards, before their scan, which classes the margin finds hard."""
    ops, margin = call.ops, call.settings.options.margin
    inputs = MarginInputs(state=call.settings.margin_state)
    if margin is not None and margin._reads_lengths:
        embeddings = ops.widen(call.embeddings)
        inputs = inputs._replace(lengths=square_root(ops, ops.row_dot(embeddings, embeddings)))
    if margin is not None and margin._stresses_hard_classes:
        counted, target = call.targets()
        inputs = inputs._replace(cosines=target / margin.scale)
        if call.settings.tracking:
            margin._track(ops, inputs, counted)
        thresholds = margin._hard_threshold(ops, inputs.cosines) * margin.scale
        curriculum = ops.columns([thresholds, ops.full(target.shape, 0) + inputs.state])
        for shard, forward in zip(call.shards, call.forwards):
            forward.curriculum = shard.ops.fetch(curriculum)
    return inputs


def _plain_loss(call: ShardedCall, scores: Report, inputs: MarginInputs) -> tuple[Array, ...]:
    """The losses, `ForwardPass.slopes`, and the slopes for the embeddings' lengths if any."""
    ops, settings, options = call.ops, call.settings, call.settings.options
    margin = options.margin
    if margin and margin._state and settings.tracking and not margin._stresses_hard_classes:
        margin._track(ops, inputs._replace(cosines=scores.target / margin.scale), scores.counted)
    if not (settings.embedding_gradient or settings.weight_gradient):
        return row_losses(ops, options, scores, inputs), None, None

    def losses_of(target: Array, others: Array, logit_sum: Array, lengths: Array) -> Array:
        varied = scores._replace(target=target, others=others, logit_sum=logit_sum)
        return row_losses(ops, options, varied, inputs._replace(lengths=lengths))

    variables = [scores.target, scores.others, scores.logit_sum, inputs.lengths]
    losses, (*slopes, length_slopes) = ops.differentiate(losses_of, variables)
    return losses, ops.columns([s for s in slopes if s is not None]), length_slopes
