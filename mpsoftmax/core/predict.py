"""The best classes of each row, found a block at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mpsoftmax.core.call import Workspace
from mpsoftmax.core.checks import whole_number
from mpsoftmax.core.exchange import Exchange
from mpsoftmax.core.ops import Array, Ops
from mpsoftmax.core.options import Options
from mpsoftmax.core.shard import Shard


def checked_k(k: int, options: Options) -> int:
    if whole_number("k", k, 1) > options.num_classes:
        raise ValueError(f"k is {k}, but the head has only {options.num_classes} classes")
    return int(k)


def predict(
    shards: Sequence[Shard], exchange: Exchange, embeddings: Array, k: int, dtype: str
) -> tuple[Array, Array]:
    """The int64 classes and the logits, both (b, k), for this process's (b, D) embeddings."""
    ops = exchange.ops
    x, _ = shards[0].maths().scaled(embeddings)
    found = [
        _shard_best(shard, whole, k, dtype)
        for shard, whole in zip(shards, exchange.share(x), strict=True)
    ]
    scores, classes = (
        ops.concat([ops.transpose(part) for part in exchange.collect(parts)])
        for parts in zip(*found, strict=True)
    )
    scores, classes = _best(ops, scores, classes, k)
    return ops.transpose(classes), ops.transpose(scores)


def _shard_best(shard: Shard, x: Array, k: int, dtype: str) -> tuple[Array, Array]:
    """(B, k) scores and classes. A shard with fewer than k classes fills up with -inf."""
    ops, batch = shard.ops, x.shape[0]
    shard.begin_call()
    call, space = shard.call(x, shard.narrow(x, dtype), dtype), Workspace(shard.matrix)
    scores = ops.full((k, batch), -math.inf)
    _, classes = ops.top_k(scores, k)
    for block in call.blocks:
        rows = shard.operand_rows(call, block, space)
        logits = shard.logits(call, block, rows, space.get("logits", block, batch))
        top, places = ops.top_k(logits, min(k, len(block)))
        found = ops.offset(places, shard.classes.start + block.start)
        scores, classes = _best(ops, ops.concat([top, scores]), ops.concat([found, classes]), k)
    return ops.transpose(scores), ops.transpose(classes)


def _best(ops: Ops, scores: Array, classes: Array, k: int) -> tuple[Array, Array]:
    top, places = ops.top_k(scores, k)
    return top, ops.pick(classes, places)
