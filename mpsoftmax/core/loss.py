"""The forward pass over all shards, which also finishes the embedding gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mpsoftmax.core.batch import BatchMaths, Targets
from mpsoftmax.core.call import Call, Sums
from mpsoftmax.core.exchange import Exchange
from mpsoftmax.core.margins import AdaFace
from mpsoftmax.core.ops import Array, Index
from mpsoftmax.core.sampling import draw_sample
from mpsoftmax.core.shard import Shard, in_turn


@dataclass
class Request:
    """What one call of the head asks for."""

    dtype: str
    training: bool
    embedding_gradient: bool
    weight_gradient: bool
    # An integer that chooses the sample, on the host or on the device.
    key: Index
    # AdaFace's running mean and deviation, updated in place while training.
    statistics: Array = None


class Result(NamedTuple):
    losses: Array  # (b,) for this process's rows
    gradient: Array | None  # (b, D): of each row's loss, for that row's embedding
    calls: list[Call]  # one per shard, for the weight gradient


class _Part(NamedTuple):
    """One shard's share of a call."""

    maths: BatchMaths
    call: Call
    sums: Sums
    targets: Targets


def forward(
    shards: Sequence[Shard], exchange: Exchange, embeddings: Array, labels: Sequence[Index],
    request: Request,
) -> Result:  # fmt: skip
    """Score this process's (b, D) embeddings.

    `labels` holds the whole batch's for each shard. A label that no shard owns is ignored.
    Exchanges: the embeddings, a few numbers per row each way, and the embedding gradient.
    """
    owner, pull, keep = shards[0].maths(), request.embedding_gradient, request.weight_gradient
    x, factors = owner.scaled(embeddings)
    parts = [_begin(*each, request) for each in zip(shards, exchange.share(x), labels, strict=True)]
    in_turn([p.maths.shard.scan(p.call, p.sums, pull=pull, keep=keep) for p in parts])
    reports = exchange.collect([p.maths.report(p.call, p.sums, p.targets) for p in parts])
    losses, terms = owner.loss_terms(
        reports, _quality(owner, exchange, embeddings, reports, request)
    )
    calls = [part.call for part in parts]
    if not (pull or keep):
        return Result(losses, None, calls)

    for shard, call, shared in zip(shards, calls, exchange.share(terms), strict=True):
        call.log_total, call.target_slope, *uniform = shard.ops.split_columns(shared)
        call.uniform_slope = uniform[0] if uniform else None
    if not pull:
        return Result(losses, None, calls)
    gradient = exchange.total([p.maths.gradient_part(p.call, p.sums, p.targets) for p in parts])
    if factors is not None:
        gradient = owner.through_normalisation(gradient, x, factors)
    elif owner.options.scale != 1:
        gradient *= owner.options.scale
    return Result(losses, gradient, calls)


def _begin(shard: Shard, x: Array, labels: Index, request: Request) -> _Part:
    maths, options, sample = shard.maths(), shard.options, None
    shard.begin_call()
    if request.training and options.sample_rate < 1:
        rows = shard.rows_of(labels, options.ignore_index)
        sample = draw_sample(shard.ops, rows, shard.classes, options.sample_rate, request.key)
    targets, operand = maths.targets(x, labels, sample, request.dtype)
    return _Part(
        maths, shard.call(x, operand, request.dtype, targets.rows, sample), Sums(), targets
    )


def _quality(
    owner: BatchMaths, exchange: Exchange, embeddings: Array, reports: Array, request: Request
) -> Array:
    ops, margin = owner.ops, owner.options.margin
    if not isinstance(margin, AdaFace):
        return None
    lengths = margin._lengths(ops, ops.widen(embeddings))
    if request.training:
        whole = exchange.share(ops.columns([lengths, owner.counted(reports)]))[0]
        margin._track(ops, request.statistics, *ops.split_columns(whole))
    return margin._quality(ops, request.statistics, lengths)
