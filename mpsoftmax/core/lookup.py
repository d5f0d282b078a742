"""Looking tokens up in the head's own shards, for tied weights."""

from __future__ import annotations

from collections.abc import Sequence

from mpsoftmax.core.exchange import Exchange
from mpsoftmax.core.ops import Array, Index
from mpsoftmax.core.options import Options
from mpsoftmax.core.sampling import local_rows
from mpsoftmax.core.shard import Shard


def check_tied(options: Options) -> None:
    if options.sub_centers > 1:
        raise ValueError(
            f"ShardedEmbedding needs one row for each token, not sub_centers={options.sub_centers}"
        )


def look_up(
    shards: Sequence[Shard], exchange: Exchange, tokens: Sequence[Index]
) -> tuple[Array, list[Index]]:
    """This process's (b, D) vectors, and each shard's `LookupPass.rows`.

    `tokens` holds the global batch's for each shard. One exchange of (B, D) arrays.
    """
    parts, places = [], []
    for shard, whole in zip(shards, tokens, strict=True):
        ops, rows = shard.ops, local_rows(shard.ops, whole, shard.classes)
        vectors = ops.widen(ops.take(shard.weight, rows.clip(0)))
        parts.append(ops.scale_rows(vectors, ops.floats(rows >= 0), vectors))
        places.append(rows)
    return exchange.total(parts), places
