"""How many classes score higher than each row's label, counted a block at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mpsoftmax.core.exchange import Exchange
from mpsoftmax.core.exclusions import Exclusions, allowed_logits
from mpsoftmax.core.ops import Array
from mpsoftmax.core.options import Options
from mpsoftmax.core.partition import as_slice, blocks_of
from mpsoftmax.core.passes import ForwardPass
from mpsoftmax.core.predict import passes_without_labels
from mpsoftmax.core.shard import Shard

# Float32 counts exactly up to here.
_EXACT_COUNT = 2**24
# A product of fewer classes may take another kernel than a block's, which rounds otherwise.
_FEWEST_CLASSES = 256


def label_rank(
    shards: Sequence[Shard],
    exchange: Exchange,
    options: Options,
    embeddings: Array,
    labels: np.ndarray,
    dtype: str,
    excluded: Exclusions | None,
) -> Array:
    """Int64 (b,), for this process's (b, D) embeddings. `labels` and `excluded` cover all B rows.

    It counts the classes that do not score higher, so a logit that is NaN never makes a hit.
    """
    ops, forwards = (
        exchange.ops,
        passes_without_labels(shards, exchange, options, embeddings, dtype),
    )
    parts = [_label_logits(shard, forward, labels) for shard, forward in zip(shards, forwards)]
    targets = ops.column_sum(exchange.gather(parts)).reshape((1, -1))
    size, rows, classes = excluded or Exclusions(len(labels))
    hidden = Exclusions(size, np.append(rows, np.arange(size)), np.append(classes, labels))
    counts = []
    for shard, forward in zip(shards, forwards):
        limits, count = shard.ops.fetch(targets), 0
        for _, logits in allowed_logits(shard, forward, hidden):
            for part in blocks_of(range(len(logits)), _EXACT_COUNT):
                count = shard.ops.count_at_most(logits[as_slice(part)], limits) + count
        counts.append(count)
    return ops.offset(-exchange.collect(counts).sum(0), options.num_classes).reshape((-1,))


def _label_logits(shard: Shard, forward: ForwardPass, labels: np.ndarray) -> Array:
    """(B, 1): 0 where another shard owns the label, and NaN for an ignored row.

    They come from the same kind of product as the other logits, so that they are rounded alike.
    """
    ops, options, centers = shard.ops, forward.options, forward.options.sub_centers
    ignored = labels == options.ignore_index
    owned = np.flatnonzero(
        ~ignored & (labels >= shard.classes.start) & (labels < shard.classes.stop)
    )
    found = ops.floats(ops.index(np.where(ignored, math.nan, 0).astype(np.float32)))
    if len(owned):
        classes, places = np.unique(labels[owned] - shard.classes.start, return_inverse=True)
        in_a_block = len(forward.blocks[0]) // centers
        classes = np.resize(classes, max(len(classes), min(in_a_block, _FEWEST_CLASSES)))
        rows = (classes[:, None] * centers + np.arange(centers)).reshape(-1)
        for block, logits in shard.engine.logits(forward, rows):
            within = places - block.start // centers
            here = (within >= 0) & (within < len(logits))
            at = ops.index(within[here] * len(labels) + owned[here])
            ops.put(found, ops.index(owned[here]), ops.take(logits.reshape((-1,)), at))
    return found.reshape((-1, 1))
