"""Looking tokens up in the head's own shards, for tied weights."""

from __future__ import annotations

from collections.abc import Sequence

from mpsoftmax.core.checks import whole_number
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


def checked_padding(padding_idx: int | None, options: Options) -> int | None:
    """As in `torch.nn.Embedding`, a negative index counts from the end."""
    if padding_idx is None:
        return None
    count = options.num_classes
    if whole_number("padding_idx", padding_idx, -count) >= count:
        raise ValueError(f"padding_idx is {padding_idx}, but the head has only {count} classes")
    return int(padding_idx) % count


def look_up(
    shards: Sequence[Shard], exchange: Exchange, tokens: Sequence[Index], padding: int | None
) -> tuple[Array, list[Index]]:
    """This process's (b, D) vectors, and each shard's `LookupPass.rows`.

    `tokens` holds the global batch's for each shard. The token `padding` gets no gradient.
    One exchange of (B, D) arrays.
    """
    parts, places = [], []
    for shard, whole in zip(shards, tokens, strict=True):
        ops, rows = shard.ops, local_rows(shard.ops, whole, shard.classes)
        vectors = ops.widen(ops.take(shard.weight, rows.clip(0)))
        parts.append(ops.scale_rows(vectors, ops.floats(rows >= 0), vectors))
        places.append(rows if padding is None else ops.xp.where(whole == padding, -1, rows))
    return exchange.total(parts), places
