"""Looking tokens up in the head's own shards, for tied weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mpsoftmax.core.exchange import Exchange
from mpsoftmax.core.ops import Array, Index
from mpsoftmax.core.shard import Shard


@dataclass
class Lookup:
    """A lookup whose backward pass has run."""

    rows: Index  # (B,) each token's row in the shard, or -1
    upstream: Array  # (B, D)


def look_up(
    shards: Sequence[Shard], exchange: Exchange, tokens: Sequence[Index]
) -> tuple[Array, list[Index]]:
    """This process's (b, D) vectors, and each shard's `Lookup.rows`.

    `tokens` holds the whole batch's for each shard. Exchanges: one sum of (B, D) arrays.
    """
    parts, places = [], []
    for shard, whole in zip(shards, tokens, strict=True):
        ops, rows = shard.ops, shard.rows_of(whole)
        vectors = ops.take(shard.weight, rows.clip(0))
        parts.append(ops.scale_rows(vectors, ops.floats(rows >= 0), vectors))
        places.append(rows)
    return exchange.total(parts), places
