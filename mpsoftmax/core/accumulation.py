"""The gradient of several backward passes: of lookups, and of losses over different samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mpsoftmax.core.call import Backward
from mpsoftmax.core.gradient import Gradient
from mpsoftmax.core.lookup import Lookup
from mpsoftmax.core.ops import Index
from mpsoftmax.core.partition import as_slice
from mpsoftmax.core.shard import Shard

Pass = Backward | Lookup


class SampledGradient(NamedTuple):
    """The gradient of some rows. A row may repeat: its first place then holds the whole sum."""

    rows: Index
    first_places: Index
    gradient: Gradient


def split_passes(passes: Sequence[Pass]) -> tuple[list[Backward], list[Lookup]]:
    losses = [p for p in passes if isinstance(p, Backward)]
    return losses, [p for p in passes if isinstance(p, Lookup)]


def sampled_rows(shard: Shard, passes: Sequence[Pass]) -> list[Index] | None:
    """The rows that the passes reach, with repeats; None unless every loss was sampled."""
    losses, lookups = split_passes(passes)
    rows = [b.call.sample.rows for b in losses if b.call.sample is not None]
    if not losses or len(rows) < len(losses):
        return None
    return rows + [shard.ops.xp.where(p.rows < 0, rows[0][:1], p.rows) for p in lookups]


def zero_gradient(shard: Shard, rows: int) -> Gradient:
    bias = None if shard.bias is None else shard.ops.full((rows,), 0)
    return Gradient(shard.ops.full((rows, shard.options.width), 0), bias)


def sampled_gradient(shard: Shard, passes: Sequence[Pass]) -> SampledGradient:
    """The summed gradient of sampled passes, in memory that follows their samples."""
    ops, reached = shard.ops, sampled_rows(shard, passes)
    assert reached is not None
    rows = ops.index_sort(ops.index_concat(reached))
    gradient, (losses, lookups) = zero_gradient(shard, rows.shape[0]), split_passes(passes)
    for backward, sample in zip(losses, reached, strict=False):
        _add_sampled(shard, backward, gradient, ops.xp.searchsorted(rows, sample))
    for lookup in lookups:
        places = ops.xp.where(lookup.rows < 0, -1, ops.xp.searchsorted(rows, lookup.rows))
        ops.add_rows(gradient.weight, places, lookup.upstream)
    return SampledGradient(rows, ops.xp.searchsorted(rows, rows), gradient)


def store_gradient(
    shard: Shard, passes: Sequence[Pass], out: Gradient, *, add: bool
) -> Iterator[None]:
    """Write or add the summed gradient to arrays of the shard's size, yielding between blocks."""
    losses, lookups = split_passes(passes)
    if unsampled := [b for b in losses if b.call.sample is None]:
        yield from shard.walk(unsampled).write(out, add=add)
    elif not add:
        for array in out:
            if array is not None:
                array[:] = 0
    for backward in losses:
        if backward.call.sample is not None:
            _add_sampled(shard, backward, out, backward.call.sample.rows)
            yield
    for lookup in lookups:
        shard.ops.add_rows(out.weight, lookup.rows, lookup.upstream)


def _add_sampled(shard: Shard, backward: Backward, out: Gradient, places: Index) -> None:
    for block, gradient in shard.walk([backward]):
        shard.ops.add_rows(out.weight, places[as_slice(block)], gradient.weight)
        if out.bias is not None:
            column = gradient.bias.reshape((-1, 1))
            shard.ops.add_rows(out.bias.reshape((-1, 1)), places[as_slice(block)], column)
