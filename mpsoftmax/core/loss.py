"""The loss and the embedding gradient, from each shard's sums.

With `neg` the log-sum-exp of a row's non-target logits and `t` its target logit after the margin,

    loss = softplus(neg - t)        d loss / d logit[j] = exp(logit[j] - log_total)

where `log_total = log(e^neg + e^t)`. Nothing is subtracted from a denominator, so nothing cancels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mpsoftmax.core.call import FLOOR, Call
from mpsoftmax.core.exchange import Exchange
from mpsoftmax.core.margins import AdaFace
from mpsoftmax.core.ops import Array, Index, Ops
from mpsoftmax.core.options import Options
from mpsoftmax.core.sampling import draw_sample
from mpsoftmax.core.shard import Shard, Sums, in_turn


@dataclass
class Request:
    """What one call of the head asks for."""

    dtype: str
    training: bool
    embedding_gradient: bool
    weight_gradient: bool
    # The seed and the number of this call, which choose the sample.
    key: tuple[int, int]
    # AdaFace's running mean and deviation, updated in place while training.
    statistics: Array = None


class Result(NamedTuple):
    losses: Array  # (b,) for this process's rows
    gradient: Array | None  # (b, D): of each row's loss, for that row's embedding
    calls: list[Call]  # one per shard, for the weight gradient


class _Target(NamedTuple):
    """Zeros where another shard owns the label."""

    owned: Array  # (B,)
    rows: Array  # (B, D) the float32 class rows, normalised under a margin
    logit: Array  # (B,) before the margin


def forward(
    shards: Sequence[Shard], exchange: Exchange, embeddings: Array, labels: Sequence[Index],
    request: Request,
) -> Result:  # fmt: skip
    """Score this process's float32 (b, D) embeddings.

    `labels` holds the whole batch's for each shard. A label that no shard owns is ignored.
    Exchanges: the embeddings, a few numbers per row each way, and the embedding gradient.
    """
    ops, options = exchange.ops, shards[0].options
    x, inverse = logit_operand(ops, options, embeddings)
    calls, targets = [], []
    for shard, whole_x, whole_labels in zip(shards, exchange.share(x), labels, strict=True):
        call, target = _begin(shard, whole_x, whole_labels, request)
        calls.append(call)
        targets.append(target)
    sums = [Sums() for _ in shards]
    pull, keep = request.embedding_gradient, request.weight_gradient
    walks = zip(shards, calls, sums, strict=True)
    in_turn([shard.scan(call, total, pull=pull, keep=keep) for shard, call, total in walks])

    parts = list(zip(shards, calls, sums, targets, strict=True))
    reports = exchange.collect([_report(*part) for part in parts])
    neg, counted, *summed = _merge(ops, reports)
    quality = _quality(exchange, options, embeddings, counted, request)
    losses, terms = _row_terms(ops, options, neg, counted, summed, quality)
    if not (pull or keep):
        return Result(losses, None, calls)

    for shard, call, shared in zip(shards, calls, exchange.share(ops.columns(terms)), strict=True):
        call.log_total, call.target_slope, *uniform = shard.ops.split_columns(shared)
        call.uniform_slope = uniform[0] if uniform else None
    if not pull:
        return Result(losses, None, calls)
    gradient = exchange.total([_gradient_part(*part) for part in parts])
    if inverse is not None:
        ops.add_scaled_rows(gradient, x, ops.row_dot(gradient, x) * -(options.scale**-2))
        return Result(losses, ops.scale_rows(gradient, inverse, gradient), calls)
    return Result(losses, gradient * options.scale, calls)


def logit_operand(ops: Ops, options: Options, embeddings: Array) -> tuple[Array, Array | None]:
    """The embeddings as they enter the logits, and each row's factor if they are normalised."""
    if not options.unit_embeddings:
        return embeddings * options.scale, None
    factors = ops.inverse_norms(embeddings) * options.scale
    return ops.scale_rows(embeddings, factors), factors


def _begin(shard: Shard, x: Array, labels: Index, request: Request) -> tuple[Call, _Target]:
    ops, options, classes = shard.ops, shard.options, shard.classes
    local = shard.rows_of(labels)
    if options.ignore_index is not None and options.ignore_index in classes:
        local = ops.xp.where(labels == options.ignore_index, -1, local)
    here = local >= 0
    sample = None
    if request.training and options.sample_rate < 1:
        key = [*request.key, classes.start]
        sample = draw_sample(ops, local, len(classes), options.sample_rate, key)

    # Labels from elsewhere read any row that takes part, and multiply it by zero.
    readable = local.clip(0) if sample is None else ops.xp.where(here, local, sample.rows[:1])
    owned, rows = ops.floats(here), ops.take(shard.weight, readable)
    ops.scale_rows(rows, ops.inverse_norms(rows) * owned if options.unit_weights else owned, rows)
    logit = ops.row_dot(rows, x)
    if shard.bias is not None:
        logit = logit + ops.take(shard.bias, readable) * owned
    return shard.begin(x, local, request.dtype, sample), _Target(owned, rows, logit)


def _report(shard: Shard, call: Call, sums: Sums, target: _Target) -> Array:
    """(B, k): the non-targets' log-sum-exp, then numbers that add up over the shards."""
    ops = shard.ops
    neg = ops.log(sums.total) if sums.shift is None else ops.log(sums.total) + sums.shift
    columns = [ops.clip(neg, FLOOR, math.inf), target.owned, target.logit]
    if shard.options.label_smoothing:
        logits = ops.row_dot(call.x, sums.rows.reshape((1, -1))) + sums.biases
        live = None if call.sample is None else call.sample.live
        size = call.blocks[-1].stop if live is None else ops.column_sum(live.reshape((-1, 1)))
        columns += [logits, ops.full(neg.shape, 0) + size]
    return ops.columns(columns)


def _merge(ops: Ops, reports: Array) -> list[Array]:
    """The columns of the shards' (S, b, k) reports, merged."""
    if reports.shape[0] == 1:
        return ops.split_columns(reports[0])
    negs = ops.split_columns(reports)[0]
    top = ops.column_max(negs)
    neg = ops.log(ops.column_sum(ops.exp(negs - top.reshape((1, -1))))) + top
    return [neg, *ops.split_columns(ops.column_sum(reports))[1:]]


def _quality(
    exchange: Exchange, options: Options, embeddings: Array, counted: Array, request: Request
) -> Array | None:
    ops, margin = exchange.ops, options.margin
    if not isinstance(margin, AdaFace):
        return None
    lengths = margin._lengths(ops, embeddings)
    if request.training:
        whole = exchange.share(ops.columns([lengths, counted]))[0]
        margin._track(ops, request.statistics, *ops.split_columns(whole))
    return margin._quality(ops, request.statistics, lengths)


def _row_terms(
    ops: Ops, options: Options, neg: Array, counted: Array, summed: list[Array], quality: Array
) -> tuple[Array, list[Array]]:
    """The losses, and `log_total`, `target_slope` and, with smoothing, `uniform_slope`.

    The slopes are the loss's derivatives for the target's raw logit and for every logit alike.
    """
    raw = summed[0]
    target, slope = raw, 1.0
    if options.margin is not None:
        cosine, slope = options.margin._apply(ops, raw / options.scale, quality)
        target = cosine * options.scale
    gap = neg - target
    losses, miss = ops.softplus(gap), ops.sigmoid(gap)
    # An ignored row's probabilities vanish under a huge denominator.
    log_total = ops.log_add_exp(neg, target) + (counted - 1) * FLOOR
    if not options.label_smoothing:
        return losses * counted, [log_total, -miss * slope * counted]
    smoothing, (logits, size) = options.label_smoothing, summed[1:]
    each = smoothing / size
    losses = losses + target * smoothing - (logits - raw + target) * each
    target_slope = (smoothing - each - miss) * slope + each
    return losses * counted, [log_total, target_slope * counted, -each * counted]


def _gradient_part(shard: Shard, call: Call, sums: Sums, target: _Target) -> Array:
    """(B, D): what this shard's classes add to the gradient for `call.x`."""
    ops = shard.ops
    factor = call.probability_factor(ops, sums.shift)
    part = ops.scale_rows(sums.pull, factor, sums.pull)
    ops.add_scaled_rows(part, target.rows, call.target_slope)
    if call.uniform_slope is not None:
        part += call.uniform_slope.reshape((-1, 1)) * sums.rows.reshape((1, -1))
    return part
