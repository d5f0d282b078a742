"""The built-in loss: plain code over the row scores, which the framework differentiates."""

from __future__ import annotations

import math

from mpsoftmax.core.engine import FusedMargin
from mpsoftmax.core.margins import ArcFace, CosFace, MarginInputs
from mpsoftmax.core.ops import Array, Elementwise
from mpsoftmax.core.options import Options
from mpsoftmax.core.scores import Report, ShardedCall


def row_losses(f: Elementwise, options: Options, scores: Report, inputs: MarginInputs) -> Array:
    """(B,) the cross-entropy after the margin, and 0 for an ignored row."""
    margin, target = options.margin, scores.target
    if margin is not None:
        target = margin._target(f, target / margin.scale, inputs) * margin.scale
    losses = f.softplus(scores.others - target)
    if options.label_smoothing:
        mean = (scores.logit_sum - scores.target + target) / scores.class_count
        losses = losses + (target - mean) * options.label_smoothing
    return losses * scores.counted


def fused_margin(options: Options) -> FusedMargin | None:
    """The one test of whether an engine may compute the loss in a kernel of its own."""
    margin = options.margin
    if options.label_smoothing:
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
    settings, reports, fused = call.settings, call.scan(), None
    if (margin := fused_margin(settings.options)) is not None:
        fused = call.shards[0].engine.fused_loss(reports, margin, settings.options.scale)
    losses, others, slopes = fused or _plain_loss(call, call.merge(reports))
    if settings.embedding_gradient or settings.weight_gradient:
        call.record(others, slopes)
    return losses, call.embedding_gradient() if settings.embedding_gradient else None


def _plain_loss(call: ShardedCall, scores: Report) -> tuple[Array, Array, Array]:
    ops, settings, options = call.ops, call.settings, call.settings.options
    inputs = MarginInputs(None, settings.margin_state)
    if options.margin is not None and options.margin._reads_lengths:
        squares = ops.row_dot(*[ops.widen(call.embeddings)] * 2)
        inputs = inputs._replace(lengths=squares * ops.inverse_root(squares))
    if settings.training and options.margin is not None and inputs.state is not None:
        options.margin._track(ops, inputs, scores.counted)
    if not (settings.embedding_gradient or settings.weight_gradient):
        return row_losses(ops, options, scores, inputs), scores.others, None
    names = ["target", "others", "logit_sum"][: 3 if options.label_smoothing else 2]
    losses, slopes = ops.differentiate(
        lambda *leaves: row_losses(
            ops, options, scores._replace(**dict(zip(names, leaves))), inputs
        ),
        [getattr(scores, name) for name in names],
    )
    return losses, scores.others, ops.columns(slopes)
