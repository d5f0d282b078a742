"""The best classes of each row, found a block at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mpsoftmax.core.checks import whole_number
from mpsoftmax.core.exchange import Exchange
from mpsoftmax.core.exclusions import Exclusions, allowed_logits
from mpsoftmax.core.loss import soft_cap
from mpsoftmax.core.ops import Array, Ops
from mpsoftmax.core.options import Options
from mpsoftmax.core.passes import FLOOR, ForwardPass
from mpsoftmax.core.shard import Shard


def checked_k(k: int, options: Options) -> int:
    if whole_number("k", k, 1) > options.num_classes:
        raise ValueError(f"k is {k}, but the head has only {options.num_classes} classes")
    return int(k)


def passes_without_labels(
    shards: Sequence[Shard], exchange: Exchange, options: Options, embeddings: Array, dtype: str
) -> list[ForwardPass]:
    """Each shard's pass over all its classes, given this process's (b, D) embeddings."""
    forwards = [shard.new_pass(options, dtype) for shard in shards]
    for shard, forward, whole in zip(shards, forwards, exchange.share(embeddings), strict=True):
        shard.engine.prepare(forward, whole, shard.ops.index(np.full(whole.shape[0], -1)), None)
    return forwards


def predict(
    shards: Sequence[Shard],
    exchange: Exchange,
    options: Options,
    embeddings: Array,
    k: int,
    dtype: str,
    excluded: Exclusions | None = None,
) -> tuple[Array, Array]:
    """The int64 classes and the logits, both (b, k), for this process's (b, D) embeddings.

    `excluded` covers all B rows. One that it and the bias leave fewer than k classes ends in -1
    and -inf.
    """
    ops, forwards = (
        exchange.ops,
        passes_without_labels(shards, exchange, options, embeddings, dtype),
    )
    found = [_shard_best(shard, forward, k, excluded) for shard, forward in zip(shards, forwards)]
    scores, classes = (
        ops.concat([ops.transpose(part) for part in exchange.collect(parts)])
        for parts in zip(*found, strict=True)
    )
    scores, classes = _best(ops, scores, classes, k)
    if excluded is not None or options.bias:
        classes = ops.where(scores < FLOOR, ops.offset(classes * 0, -1), classes)
    return ops.transpose(classes), ops.transpose(soft_cap(ops, scores, options.softcap))


def _shard_best(
    shard: Shard, forward: ForwardPass, k: int, excluded: Exclusions | None
) -> tuple[Array, Array]:
    """(B, k) scores and classes. A shard with fewer than k classes fills up with -inf."""
    ops = shard.ops
    scores = ops.full((k, forward.batch.x.shape[0]), -math.inf)
    _, classes = ops.top_k(scores, k)
    for first, logits in allowed_logits(shard, forward, excluded):
        top, places = ops.top_k(logits, min(k, logits.shape[0]))
        found = ops.offset(places, first)
        scores, classes = _best(ops, ops.concat([top, scores]), ops.concat([found, classes]), k)
    return ops.transpose(scores), ops.transpose(classes)


def _best(ops: Ops, scores: Array, classes: Array, k: int) -> tuple[Array, Array]:
    top, places = ops.top_k(scores, k)
    return top, ops.pick(classes, places)
