"""The best classes of each row, found a block at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mpsoftmax.core.checks import whole_number
from mpsoftmax.core.exchange import Exchange
from mpsoftmax.core.loss import soft_cap
from mpsoftmax.core.ops import Array, Ops
from mpsoftmax.core.options import Options
from mpsoftmax.core.passes import ForwardPass
from mpsoftmax.core.shard import Shard


def checked_k(k: int, options: Options) -> int:
    if whole_number("k", k, 1) > options.num_classes:
        raise ValueError(f"k is {k}, but the head has only {options.num_classes} classes")
    return int(k)


def predict(
    shards: Sequence[Shard],
    exchange: Exchange,
    options: Options,
    embeddings: Array,
    k: int,
    dtype: str,
) -> tuple[Array, Array]:
    """The int64 classes and the logits, both (b, k), for this process's (b, D) embeddings."""
    ops, found = exchange.ops, []
    for shard, whole in zip(shards, exchange.share(embeddings), strict=True):
        forward = shard.new_pass(options, dtype)
        shard.engine.prepare(forward, whole, shard.ops.index(np.full(whole.shape[0], -1)), None)
        found.append(_shard_best(shard, forward, k))
    scores, classes = (
        ops.concat([ops.transpose(part) for part in exchange.collect(parts)])
        for parts in zip(*found, strict=True)
    )
    scores, classes = _best(ops, scores, classes, k)
    return ops.transpose(classes), soft_cap(ops, ops.transpose(scores), options.softcap)


def _shard_best(shard: Shard, forward: ForwardPass, k: int) -> tuple[Array, Array]:
    """(B, k) scores and classes. A shard with fewer than k classes fills up with -inf."""
    ops = shard.ops
    scores = ops.full((k, forward.batch.x.shape[0]), -math.inf)
    _, classes = ops.top_k(scores, k)
    for block, logits in shard.engine.logits(forward):
        top, places = ops.top_k(logits, min(k, logits.shape[0]))
        found = ops.offset(places, shard.classes.start + block.start // forward.options.sub_centers)
        scores, classes = _best(ops, ops.concat([top, scores]), ops.concat([found, classes]), k)
    return ops.transpose(scores), ops.transpose(classes)


def _best(ops: Ops, scores: Array, classes: Array, k: int) -> tuple[Array, Array]:
    top, places = ops.top_k(scores, k)
    return top, ops.pick(classes, places)
