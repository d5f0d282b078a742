"""The maths over a batch's rows: the targets, the loss and the embedding gradient.

With `neg` the log-sum-exp of a row's non-target logits and `t` its target logit after the margin,

    loss = softplus(neg - t)        d loss / d logit[j] = exp(logit[j] - log_total)

where `log_total = log(e^neg + e^t)`. Nothing is subtracted from a denominator, so nothing cancels.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from mpsoftmax.core.call import FLOOR, Call, Sums
from mpsoftmax.core.ops import Array, Index
from mpsoftmax.core.sampling import Sample

if TYPE_CHECKING:
    from mpsoftmax.core.shard import Shard


class Targets(NamedTuple):
    """Where another shard owns the label, `rows` is -1 and the floats are 0."""

    rows: Index  # (B,) the label's row in the shard
    owned: Array  # (B,)
    logit: Array  # (B,) from float32 operands, before the margin
    vectors: Array  # (B, D) those rows, normalised under a margin; an engine may read them again


class BatchMaths:
    """On one shard's device. A process's first shard also does the work for the rows it owns."""

    def __init__(self, shard: Shard) -> None:
        self.shard, self.ops, self.options = shard, shard.ops, shard.options

    def scaled(self, embeddings: Array) -> tuple[Array, Array]:
        """The float32 embeddings as they enter the logits, and the rows' factors if normalised."""
        ops, options, embeddings = self.ops, self.options, self.ops.widen(embeddings)
        if not options.unit_embeddings:
            return embeddings * options.scale, None
        unit, factors = ops.unit_rows(embeddings)
        return unit * options.scale, factors * options.scale

    def targets(
        self, x: Array, labels: Index, sample: Sample | None, dtype: str
    ) -> tuple[Targets, Array]:
        """The targets, and `x` in the products' type."""
        shard, ops = self.shard, self.ops
        rows = shard.rows_of(labels, self.options.ignore_index)
        # Labels from elsewhere read any row that takes part, and multiply it by zero.
        readable = rows.clip(0) if sample is None else ops.xp.where(rows < 0, sample.rows[:1], rows)
        owned, vectors = ops.floats(rows >= 0), ops.take(shard.weight, readable)
        if self.options.unit_weights:
            vectors, _ = ops.unit_rows(vectors)
        logit = ops.row_dot(ops.scale_rows(vectors, owned, vectors), x)
        if shard.bias is not None:
            logit = logit + ops.take(shard.bias, readable) * owned
        return Targets(rows, owned, logit, vectors), shard.narrow(x, dtype)

    def report(self, call: Call, sums: Sums, targets: Targets) -> Array:
        """(B, k): the non-targets' log-sum-exp, then numbers that add up over the shards."""
        ops = self.ops
        neg = ops.log(sums.total) if sums.shift is None else ops.log(sums.total) + sums.shift
        columns = [neg, targets.owned, targets.logit]
        if self.options.label_smoothing:
            logits = ops.row_dot(call.x, sums.rows.reshape((1, -1))) + sums.biases
            live = None if call.sample is None else call.sample.live
            size = call.blocks[-1].stop if live is None else ops.column_sum(live.reshape((-1, 1)))
            columns += [logits, ops.full(neg.shape, 0) + size]
        return ops.columns(columns)

    def counted(self, reports: Array) -> Array:
        """1 for each row whose label some shard owns, else 0."""
        return self.ops.column_sum(self.ops.split_columns(reports)[1])

    def loss_terms(self, reports: Array, quality: Array) -> tuple[Array, Array]:
        """From the shards' (S, b, k) reports: the (b,) losses, and (b, 2 or 3) terms.

        The terms are `log_total` and the loss's derivatives: for the target's logit before the
        margin and, with smoothing, for every logit alike.
        """
        ops, options = self.ops, self.options
        negs = ops.clip(ops.split_columns(reports)[0], FLOOR, math.inf)
        top = ops.column_max(negs)
        neg = ops.log(ops.column_sum(ops.exp(negs - top.reshape((1, -1))))) + top
        _, counted, raw, *smoothed = ops.split_columns(ops.column_sum(reports))
        target, slope = raw, 1.0
        if options.margin is not None:
            cosine, slope = options.margin._apply(ops, raw / options.scale, quality)
            target = cosine * options.scale
        gap = neg - target
        losses, slopes = ops.softplus(gap), [-ops.sigmoid(gap) * slope]
        if options.label_smoothing:
            smoothing, (logits, size) = options.label_smoothing, smoothed
            each = smoothing / size
            losses = losses + target * smoothing - (logits - raw + target) * each
            slopes = [slopes[0] + (smoothing - each) * slope + each, -each]
        # An ignored row's probabilities vanish under a huge denominator.
        log_total = ops.log_add_exp(neg, target) + (counted - 1) * FLOOR
        return losses * counted, ops.columns([log_total, *(s * counted for s in slopes)])

    def gradient_part(self, call: Call, sums: Sums, targets: Targets) -> Array:
        """(B, D): what this shard's classes add to the gradient for `call.x`."""
        part = self.pull_and_targets(call, sums, targets)
        if call.uniform_slope is not None:
            part += call.uniform_slope.reshape((-1, 1)) * sums.rows.reshape((1, -1))
        return part

    def pull_and_targets(self, call: Call, sums: Sums, targets: Targets) -> Array:
        part = self.ops.scale_rows(
            sums.pull, call.probability_factor(self.ops, sums.shift), sums.pull
        )
        self.ops.add_scaled_rows(part, targets.vectors, call.target_slope)
        return part

    def through_normalisation(self, gradient: Array, x: Array, factors: Array) -> Array:
        """The gradient for the embeddings, from that for `scaled`'s result, in place."""
        ops = self.ops
        ops.add_scaled_rows(gradient, x, ops.row_dot(gradient, x) * -(self.options.scale**-2))
        return ops.scale_rows(gradient, factors, gradient)
